test(
  'lcore',
  executable(
    'lcore_test',
    'eal_test.cpp',
    'loop_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  env: {'RC_PARAMS': 'seed=1'},
  suite: 'threads',
  timeout: 300,
)
