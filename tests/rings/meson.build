test(
  'shared_ring',
  executable(
    'shared_ring_test',
    'shared_ring_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  env: {'RC_PARAMS': 'seed=1'},
  suite: 'threads',
  timeout: 600,
)
