# growth_test.cpp is a part of each driver's own tests.
pinned_test = executable(
  'pinned_test',
  'pinned_test.cpp',
  dependencies: test_dep,
  link_with: node_rig,
  build_by_default: false,
)
foreach name, run : {
  'pinned_mlx5': [['--device', 'mlx5:8'], 'o2ib0', 'Pinned.*'],
  'pinned_efa': [['--device', 'efa:8', '--generation', 'read'], 'efa0(;ipif=lo)', 'Pinned.*'],
  'pinned_cramped': [['--device', 'mlx5:1', '--max-mr', '4'], 'o2ib0', 'Cramped.*'],
}
  test(
    name,
    on_model,
    args: ['system', run[0], '--', pinned_test, '--gtest_filter=' + run[2]],
    env: vnic_env + {'RAILYARD_TEST_NET': run[1]},
    depends: vnic_model,
    suite: name == 'pinned_mlx5' ? 'threads' : [],
    timeout: 300,
  )
endforeach
