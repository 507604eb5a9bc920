cuda_rig_dep = declare_dependency(
  compile_args: test_optimisation,
  include_directories: include_directories('..'),
  link_with: cuda_stand_in,
  dependencies: [cuda, gtest],
)
test(
  'cuda_stand_in',
  executable(
    'cuda_stand_in_test',
    'ipc_test.cpp',
    'memory_test.cpp',
    'stream_test.cpp',
    dependencies: cuda_rig_dep,
    build_by_default: false,
  ),
  env: cuda_env,
)

# Each kind of device has its own test endpoint, and their names clash.
foreach device, endpoint : {'efa': 'endpoint.cpp', 'mlx5': 'mlx5/end.cpp'}
  nic_test = executable(
    'vnic_gpu_@0@_test'.format(device),
    device + '_link.cpp',
    'nic_test.cpp',
    '../../vnic/tests' / endpoint,
    '../../vnic/tests/tool.cpp',
    dependencies: [cuda_rig_dep, vnic_test_dep, dependency('libmlx5', include_type: 'system')],
    build_by_default: false,
  )
  # How late writes are, in milliseconds, and the cases.
  runs = {device: ['0', device == 'mlx5' ? '-LateWrites.*' : '-LateWrites.*:Mlx5*']}
  if device == 'mlx5'
    runs += {'late-writes': ['600000', 'LateWrites.*']}
  endif
  foreach name, run : runs
    test(
      'vnic-gpu-' + name,
      on_model,
      args: [
        ['system', '--device', device + ':2', '--late-writes', run[0], '--'],
        [nic_test, '--gtest_filter=' + run[1]],
      ],
      env: vnic_test_env + cuda_env,
      depends: vnic_model,
    )
  endforeach
endforeach
