efa_test = executable(
  'efa_pmd_test',
  '../verbs/growth_test.cpp',
  'conformance_test.cpp',
  'faults_test.cpp',
  'fences_test.cpp',
  'handles_test.cpp',
  'manager_test.cpp',
  'rail_test.cpp',
  dependencies: conformance_dep,
  build_by_default: false,
)
efa_nets = {'RAILYARD_TEST_CLIENT_NET': 'efa0(efa_0)', 'RAILYARD_TEST_SERVER_NET': 'efa0(efa_1)'}

# rdma-core 44 has no RDMA write, so the newest devices get a current one.
foreach generation, library : {'send': 'system', 'read': 'system', 'write': 'current'}
  host = [library, '--device', 'efa:8', '--generation', generation, '--max-ah', '32']
  host += ['--late-writes', '200', '--']
  test(
    'efa_pmd_' + generation,
    on_model,
    args: [host, efa_test, '--gtest_filter=-EndlessSilence.*:Lingering.*'],
    env: vnic_env + {'RAILYARD_TEST_EFA_GENERATION': generation},
    depends: vnic_model,
    suite: generation == 'send' ? 'full' : [],
    timeout: 600,
  )
  test(
    'node_efa_' + generation,
    on_model,
    args: [host, node_test, '--gtest_filter=On/*'],
    env: vnic_env + efa_nets,
    depends: [vnic_model, server_process],
    suite: generation == 'read' ? [] : 'full',
    priority: 1,
    timeout: 600,
  )
endforeach

foreach name, run : {
  'no_qkeys': [['--ignore-qkeys'], 'Efa/Copies.*Fence*:Frames.*', []],
  'lingering': [[], 'Lingering.*', 'full'],
}
  test(
    'efa_pmd_' + name,
    on_model,
    args: ['current', '--device', 'efa:8', run[0], '--', efa_test, '--gtest_filter=' + run[1]],
    env: vnic_env + {'RAILYARD_TEST_EFA_GENERATION': 'write'},
    depends: vnic_model,
    suite: run[2],
    timeout: 300,
  )
endforeach

test(
  'efa_pmd_silence',
  on_model,
  args: [
    ['system', '--device', 'efa:8', '--timeout', '600000', '--'],
    [efa_test, '--gtest_filter=EndlessSilence.*'],
  ],
  env: vnic_env,
  depends: vnic_model,
  timeout: 300,
)

efa_nodes_test = executable(
  'efa_nodes_test',
  'nodes_test.cpp',
  'registration_test.cpp',
  dependencies: test_dep,
  link_with: node_rig,
  build_by_default: false,
)
foreach name, run : {'efa_nodes': ['-Efa/Crowd.*:Limits.*', []], 'efa_crowd': ['Efa/Crowd.*', 'full']}
  test(
    name,
    on_model,
    args: [
      ['system', '--device', 'efa:65', '--generation', 'read', '--max-ah', '8', '--'],
      [efa_nodes_test, '--gtest_filter=' + run[0]],
    ],
    env: vnic_env,
    depends: vnic_model,
    suite: run[1],
    priority: 1,
    timeout: 600,
  )
endforeach

test(
  'efa_limits',
  on_model,
  args: [
    ['current', '--device', 'efa:4', '--untouched', '--max-pages', '9999999,9999999,9999999,4096'],
    ['--', efa_nodes_test, '--gtest_filter=Limits.*'],
  ],
  env: vnic_env,
  depends: vnic_model,
  timeout: 300,
)

# A trial, which shows only that the benchmark runs.
test(
  'efa_registration_bench',
  on_model,
  args: [
    ['current', '--device', 'efa:32', '--untouched', '--'],
    executable(
      'registration_bench',
      'registration_bench.cpp',
      include_directories: '..',
      dependencies: core_dep,
      build_by_default: false,
    ),
  ],
  env: vnic_env,
  depends: vnic_model,
  suite: 'full',
  timeout: 300,
)
