simulator = static_library(
  'simulator',
  'driver.cpp',
  'fabric.cpp',
  'ledger.cpp',
  'main.cpp',
  'memory.cpp',
  'mishaps.cpp',
  'process.cpp',
  'run.cpp',
  'slow_path.cpp',
  'workload.cpp',
  include_directories: '..',
  dependencies: core_dep,
  build_by_default: false,
)
sim = executable('sim', link_whole: simulator, dependencies: core_dep, build_by_default: false)
