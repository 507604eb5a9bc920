simulator = static_library(
  'simulator',
  'director.cpp',
  'driver.cpp',
  'fabric.cpp',
  'ledger.cpp',
  'memory.cpp',
  'process.cpp',
  'rig.cpp',
  'slow_path.cpp',
  'workload.cpp',
  include_directories: '..',
  dependencies: core_dep,
  build_by_default: false,
)
sim = executable(
  'sim',
  'main.cpp',
  include_directories: '..',
  link_with: simulator,
  dependencies: core_dep,
  build_by_default: false,
)

# Its own session layer comes first in the link, so the real one is never drawn from the archive.
mutant = executable(
  'mutant',
  custom_target(
    'mutant_source',
    input: session_sources,
    output: 'mutant_session.cpp',
    command: [find_program('mutate.py'), '@OUTPUT@', '@INPUT@'],
  ),
  cpp_args: '-O0',
  objects: sim.extract_all_objects(recursive: false),
  link_with: simulator,
  dependencies: core_dep,
  build_by_default: false,
)

test(
  'sim_scenarios',
  executable(
    'scenarios_test',
    'scenarios_test.cpp',
    link_with: simulator,
    dependencies: test_dep,
    build_by_default: false,
  ),
  timeout: 300,
)

test(
  'sim_incast',
  executable(
    'incast_test',
    'incast_test.cpp',
    link_with: simulator,
    dependencies: test_dep,
    build_by_default: false,
  ),
  suite: 'once',
  timeout: 300,
)

test(
  'sim',
  find_program('python3'),
  args: ['-B', files('../apps/harness.py'), 'sim_test'],
  env: {
    'PROGRAMS': meson.current_build_dir(),
    'PYTHONPATH': meson.current_source_dir(),
    'SANITIZERS': get_option('b_sanitize'),
  },
  depends: [sim, mutant],
  protocol: 'tap',
  timeout: 600,
)
