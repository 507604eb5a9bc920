test(
  'session',
  executable(
    'session_test',
    'frames_test.cpp',
    'waiting_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  timeout: 300,
)
