test(
  'shared_ring',
  executable(
    'shared_ring_test',
    'shared_ring_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  suite: 'threads',
  timeout: 600,
)
