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
    'hand_over_test.cpp',
    dependencies: conformance_dep,
    build_by_default: false,
  ),
  env: guest_limits,
  suite: 'optimised',
  priority: 2,
  timeout: 2000,
)

mlx5_test = executable(
  'mlx5_test',
  '../verbs/growth_test.cpp',
  'direct_test.cpp',
  'fabrics_test.cpp',
  'interruptions_test.cpp',
  'model_test.cpp',
  'xrc_test.cpp',
  dependencies: conformance_dep,
  build_by_default: false,
)
# The parameters with verbs at both ends, or with XRC at one. The others cover each of those parts.
further_ways = 'Mlx5/*/1:Mlx5/*/4:Mlx5/*/5'
roce = ['--roce', '--gid-holes', '3', '--mtu', '4096,1024,4096,4096']
two_fabrics = ['--no-ip', '--switch', '0,0,1,1', '--speed', 'ndr', '--grh-required', '--relaxed-only']
late_writes = ['--late-writes', '200']
# Each needs a host of its own: the library, the model's options, the cases, and the suite.
foreach name, host : {
  'mlx5': ['system', late_writes, 'Mlx5*-' + further_ways, []],
  'mlx5_further_ways': ['system', late_writes, further_ways, 'full'],
  'mlx5_current': ['current', [], 'Mlx5/Conformance.*:Mlx5/Queues.*', 'full'],
  'mlx5_no_blueflame': ['system', ['--no-blueflame'], 'Mlx5/Queues.*/0', []],
  'mlx5_no_blueflame_further_ways': ['system', ['--no-blueflame'], 'Mlx5/Queues.*-*/0', 'full'],
  'mlx5_no_ip': ['system', ['--no-ip'], 'NoIp*', []],
  'mlx5_two_fabrics': ['system', two_fabrics, 'TwoFabrics.*', []],
  'mlx5_one_subnet': ['system', ['--one-ip-subnet'], 'OneSubnet.*', []],
  'mlx5_roce': ['system', roce, '*/Roce.*', []],
  'mlx5_virtual_function': ['system', roce + ['--virtual-function'], '*/Roce.*', []],
  'mlx5_bond': ['system', ['--roce', '--bond', '2'], 'Bond.*', []],
  'mlx5_plain': ['system', ['--no-xrc', '--no-thread-domains', '--max-qp', '4'], 'PlainDevice.*', []],
  'mlx5_lossy': ['system', ['--cm-loss', '30'], 'LossyCm.*', []],
}
  test(
    name,
    on_model,
    args: [host[0], '--device', 'mlx5:4', host[1], '--', mlx5_test, '--gtest_filter=' + host[2]],
    env: vnic_env,
    depends: vnic_model,
    suite: host[3],
    priority: 1,
    timeout: 600,
  )
endforeach

mlx5_nodes_test = executable(
  'mlx5_nodes_test',
  'eviction_test.cpp',
  'late_writes_test.cpp',
  'nodes_test.cpp',
  dependencies: test_dep,
  link_with: node_rig,
  build_by_default: false,
)
# Without ASan to find leaks, it takes a thousand kills for one to show.
foreach name, run : {'mlx5_nodes': ['-*/FewQueuePairs.*', []], 'mlx5_kills': ['Kills.*', 'full']}
  test(
    name,
    on_model,
    args: ['system', '--device', 'mlx5:2', late_writes, '--', mlx5_nodes_test, '--gtest_filter=' + run[0]],
    # Blocks in malloc's per-thread caches would count as in use.
    env: vnic_env + {'GLIBC_TUNABLES': 'glibc.malloc.tcache_count=0'},
    depends: [vnic_model, server_process],
    suite: run[1],
    priority: 1,
    timeout: 900,
  )
endforeach

test(
  'mlx5_eviction',
  on_model,
  args: [
    ['system', '--device', 'mlx5:8', '--max-qp', '4', '--timeout', '20000'],
    ['--', mlx5_nodes_test, '--gtest_filter=*/FewQueuePairs.*'],
  ],
  env: vnic_env,
  depends: vnic_model,
  timeout: 600,
)

foreach name, host : {'rc': [[], 'qp=rc'], 'xrc': [[], 'qp=xrc'], 'no_ip': [['--no-ip'], 'path=verbs']}
  test(
    'node_mlx5_' + name,
    on_model,
    args: ['system', '--device', 'mlx5:2', host[0], '--', node_test, '--gtest_filter=On/*'],
    env: vnic_env + {
      'RAILYARD_TEST_CLIENT_NET': 'o2ib0(mlx5_0;@0@)'.format(host[1]),
      'RAILYARD_TEST_SERVER_NET': 'o2ib0(mlx5_1;@0@)'.format(host[1]),
    },
    depends: [vnic_model, server_process],
    suite: name == 'xrc' ? [] : 'full',
    priority: 1,
    timeout: 600,
  )
endforeach
