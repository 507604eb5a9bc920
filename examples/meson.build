hello = executable('hello', 'hello.cpp', dependencies: railyard_dep)
kv_transfer = executable('kv_transfer', 'kv_transfer.cpp', dependencies: railyard_dep)
