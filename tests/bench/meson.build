# For tools/instructions. Linked as an application would be.
executable(
  'one_message',
  'one_message.cpp',
  include_directories: '..',
  dependencies: [railyard_dep, threads],
  build_by_default: false,
)

# For tools/compare and tools/scale.
bench_programs = []
foreach name : ['bare', 'crowd', 'in_a_service']
  bench_programs += executable(
    name,
    name + '.cpp',
    include_directories: '..',
    dependencies: apps_dep,
    build_by_default: false,
  )
endforeach
