nixl_test = executable(
  'nixl_test',
  'engine_test.cpp',
  'transfer_test.cpp',
  include_directories: '../../plugins/nixl',
  link_with: nixl_engine,
  dependencies: test_dep,
  build_by_default: false,
)
# Its constants are searched as NIXL's are, so they must have no red zones between them.
nixl_common = shared_module(
  'nixl_common',
  'nixl_common.cpp',
  override_options: 'b_sanitize=none',
  build_by_default: false,
)

test(
  'nixl',
  nixl_test,
  args: '--gtest_filter=-LongList.*:*DeviceMemory.*',
  env: {'NIXL_COMMON': nixl_common.full_path()},
  depends: nixl_common,
  suite: 'threads',
  timeout: 300,
)
test('nixl_long_list', nixl_test, args: '--gtest_filter=LongList.*', timeout: 300)
if not is_disabler(cuda)
  test(
    'nixl_gpu',
    nixl_test,
    args: '--gtest_filter=*DeviceMemory.*',
    env: cuda_env,
    depends: cuda_stand_in,
    timeout: 300,
  )
endif
