test(
  'session',
  executable(
    'session_test',
    'frames_test.cpp',
    'waiting_test.cpp',
    'tag_frames_test.cpp',
    'tag_matcher_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  timeout: 300,
)
