memory_test = executable(
  'memory_test',
  'registry_test.cpp',
  'shared_pages_test.cpp',
  dependencies: test_dep,
  build_by_default: false,
)
test('memory', memory_test, args: '--gtest_filter=-Pool.*', suite: 'threads', timeout: 300)
test(
  'memory_huge_pages',
  in_guest,
  args: ['env', 'RAILYARD_TEST_OWNS_HUGE_PAGES=1', memory_test, '--gtest_filter=Pool.*'],
  env: guest_limits,
  suite: 'full',
  timeout: 2000,
)
