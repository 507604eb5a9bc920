hello = executable('hello', 'hello.cpp', dependencies: railyard_dep)
