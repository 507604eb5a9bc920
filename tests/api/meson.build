test(
  'api',
  executable(
    'api_test',
    'layout_test.cpp',
    'result_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
)
