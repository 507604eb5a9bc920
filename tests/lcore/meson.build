test(
  'lcore',
  executable(
    'lcore_test',
    'loop_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  suite: 'threads',
  timeout: 300,
)
