test(
  'ib_pmd',
  executable('ib_pmd_test', 'host_test.cpp', dependencies: test_dep, build_by_default: false),
)

test(
  'ib_pmd_guest',
  in_guest,
  args: executable(
    'ib_pmd_guest_test',
    'guest_test.cpp',
    dependencies: conformance_dep,
    build_by_default: false,
  ),
  env: guest_limits,
  suite: 'guest',
  is_parallel: false,
  timeout: 2000,
)
