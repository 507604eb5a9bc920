test(
  'base',
  executable(
    'base_test',
    'addresses_test.cpp',
    'aead_test.cpp',
    'dynamic_library_test.cpp',
    'log_test.cpp',
    'units_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  timeout: 300,
)
