test(
  'golden',
  executable(
    'golden_test',
    'discovery_test.cpp',
    'drivers_test.cpp',
    'encryption_test.cpp',
    'frames_test.cpp',
    'stored_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
)
