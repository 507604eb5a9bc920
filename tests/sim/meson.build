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
  'tags.cpp',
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
  suite: 'optimised',
  timeout: 300,
)

# The sanitizers see what a seed does to memory, and the optimised build tries more seeds.
foreach name, run : {
  'sim': ['sim_test', [sim, mutant], 'optimised'],
  'sim_sanitized': ['sim_test.Simulator.test_the_promises_hold_and_every_mechanism_is_reached', sim, []],
}
  test(
    name,
    python,
    args: [harness, run[0]],
    env: {
      'PROGRAMS': meson.current_build_dir(),
      'PYTHONPATH': meson.current_source_dir(),
      'SANITIZERS': get_option('b_sanitize'),
    },
    depends: run[1],
    suite: run[2],
    protocol: 'tap',
    timeout: 600,
  )
endforeach
