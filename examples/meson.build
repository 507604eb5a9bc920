hello = executable('hello', 'hello.cpp', dependencies: railyard_dep)
kv_transfer = executable('kv_transfer', 'kv_transfer.cpp', dependencies: railyard_dep)
kv_service = executable('kv_service', 'kv_service.cpp', dependencies: [railyard_dep, threads])
event_loop = executable('event_loop', 'event_loop.cpp', dependencies: railyard_dep)

add_languages('c', native: false)
hello_c = executable(
  'hello_c',
  'hello.c',
  c_args: ['-Wpedantic', '-Wconversion'],
  override_options: ['c_std=c99', 'unity=off'],
  dependencies: railyard_dep,
)
