hello = executable('hello', 'hello.cpp', dependencies: railyard_dep)
kv_transfer = executable('kv_transfer', 'kv_transfer.cpp', dependencies: railyard_dep)
kv_service = executable('kv_service', 'kv_service.cpp', dependencies: [railyard_dep, threads])
event_loop = executable('event_loop', 'event_loop.cpp', dependencies: railyard_dep)
