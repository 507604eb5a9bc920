# For tools/instructions. Linked as an application would be.
executable(
  'one_message',
  'one_message.cpp',
  include_directories: '..',
  dependencies: [railyard_dep, threads],
  build_by_default: false,
)

# For tools/compare, tools/encrypt-bench and tools/scale.
bench_programs = [
  executable('bare', 'bare.cpp', include_directories: ['..', private_headers], build_by_default: false),
]
foreach name : ['bare_cipher', 'crowd', 'in_a_service', 'leases', 'tags', 'workers']
  bench_programs += executable(
    name,
    name + '.cpp',
    include_directories: '..',
    dependencies: apps_dep,
    build_by_default: false,
  )
endforeach

# For the linter and the compiler's warnings. tools/compare compiles it for the UCX that it finds.
ucx = dependency('ucx', required: false, include_type: 'system')
if ucx.found()
  bench_programs += executable('ucx', 'ucx.cpp', include_directories: '..', dependencies: ucx, build_by_default: false)
endif
