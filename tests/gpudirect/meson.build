test(
  'device_provider',
  executable(
    'provider_test',
    'host_payloads_test.cpp',
    'provider_test.cpp',
    dependencies: test_dep,
    link_with: node_rig,
    build_by_default: false,
  ),
  suite: 'threads',
  timeout: 300,
)

gpu_test = disabler()
if is_disabler(cuda)
  test('gpu', find_program('sh'), args: ['-c', 'echo "skipped: this build has no cuda.h"; exit 77'])
  subdir_done()
endif

# So that what other builds take instead is compiled and linted too.
static_library('without_cuda', '../../src/gpudirect/absent.cpp', dependencies: core_dep)

gpu_rig = declare_dependency(
  link_whole: static_library(
    'gpu_rig',
    'application.cpp',
    dependencies: [test_dep, cuda],
    build_by_default: false,
  ),
  link_with: node_rig,
  dependencies: [test_dep, cuda],
)
gpu_test = executable(
  'gpu_test',
  'default_streams_test.cpp',
  'ipc_test.cpp',
  'kernels_test.cpp',
  'leases_test.cpp',
  'messages_test.cpp',
  'registrations_test.cpp',
  'tags_test.cpp',
  'transfers_test.cpp',
  dependencies: gpu_rig,
  build_by_default: false,
)
gpu_needs = [cuda_stand_in, server_process, vnic_model]

# On the machine's own libcuda, or skipped.
test('gpu_real', gpu_test, depends: server_process, suite: 'full', timeout: 900)
test('gpu', gpu_test, env: cuda_env, depends: gpu_needs, priority: 1, timeout: 600)
test(
  'gpu_host_only',
  executable(
    'host_only_test',
    'host_only_test.cpp',
    dependencies: [test_dep, cuda],
    link_with: node_rig,
    build_by_default: false,
  ),
  env: cuda_env,
  depends: cuda_stand_in,
)

# A trial, which shows only that the benchmark runs.
test(
  'gpu_host_send_bench',
  executable(
    'host_send_bench',
    'host_send_bench.cpp',
    include_directories: ['..', private_headers],
    dependencies: [railyard_dep, fmt],
    build_by_default: false,
  ),
  args: '1',
  env: cuda_env,
  depends: cuda_stand_in,
  suite: 'full',
)

# The library, the device and its options, each node's net, and the driver's conformance suite.
gpu_hosts = {
  'efa_send': ['system', ['efa:8', '--generation', 'send'], 'efa0(efa_@0@,efa_@1@)', []],
  'efa_read': ['system', ['efa:8', '--generation', 'read'], 'efa0(efa_@0@,efa_@1@)', [efa_test]],
  'efa_write': ['current', ['efa:8', '--generation', 'write'], 'efa0(efa_@0@,efa_@1@)', [efa_test]],
  'mlx5_rc': ['system', ['mlx5:4'], 'o2ib0(mlx5_@0@;qp=rc;path=verbs,mlx5_@1@;qp=rc)', [mlx5_test]],
  'mlx5_xrc': ['system', ['mlx5:4'], 'o2ib0(mlx5_@0@;qp=xrc,mlx5_@1@;qp=xrc)', []],
}
foreach name, row : gpu_hosts
  host = [row[0], '--device', row[1], '--']
  nets = {
    'RAILYARD_TEST_CLIENT_NET': row[2].format(0, 2),
    'RAILYARD_TEST_SERVER_NET': row[2].format(1, 3),
  }
  if name != 'efa_send'
    nets += {'RAILYARD_TEST_GPUDIRECT': '1'}
  endif
  test(
    'gpu_' + name,
    on_model,
    args: [host, gpu_test, '--gtest_filter=On/*'],
    env: vnic_env + cuda_env + nets,
    depends: gpu_needs,
    suite: name == 'mlx5_xrc' ? [] : 'full',
    priority: 1,
    timeout: 600,
  )
  foreach conformance : row[3]
    test(
      'gpu_conformance_' + name,
      on_model,
      args: [host, conformance, '--gtest_filter=*/Conformance.*'],
      env: vnic_env + cuda_env + {'RAILYARD_TEST_DEVICE': 'cuda:0'},
      depends: gpu_needs,
      suite: 'full',
      timeout: 600,
    )
  endforeach
endforeach

gpu_rails_test = executable(
  'gpu_rails_test',
  'rails_test.cpp',
  dependencies: gpu_rig,
  build_by_default: false,
)
p5 = meson.project_source_root() / '../shared/topologies/aws-p5.48xl.hwloc.xml'
foreach name, machine : {'gpu_rails': {}, 'gpu_rails_p5': {'REAL_TOPOLOGY': p5}}
  test(
    name,
    on_model,
    args: ['system', '--device', 'efa:32', '--generation', 'read', '--', gpu_rails_test],
    env: vnic_env + cuda_env + machine,
    depends: gpu_needs,
    suite: 'full',
    timeout: 600,
  )
endforeach
