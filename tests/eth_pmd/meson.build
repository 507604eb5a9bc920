on_ethernet = find_program('../rigs/on-ethernet')
ethernet_shims = {}
foreach name : ['packet_loss_shim', 'nic_shim']
  shim = shared_library(
    name,
    f'../rigs/@name@.cpp',
    dependencies: dpdk,
    # It is also loaded into the programs that a test runs, which have no sanitizer.
    override_options: 'b_sanitize=none',
    build_by_default: false,
  )
  ethernet_shims += {name: shim}
endforeach
packet_loss_shim = ethernet_shims['packet_loss_shim']
nic_shim = ethernet_shims['nic_shim']
ethernet_env = {'PACKET_LOSS_SHIM': packet_loss_shim.full_path(), 'NIC_SHIM': nic_shim.full_path()}

eth_test = executable(
  'eth_pmd_test',
  'conformance_test.cpp',
  'network_test.cpp',
  'packets_test.cpp',
  'rail_test.cpp',
  'tampering_test.cpp',
  dependencies: conformance_dep,
  build_by_default: false,
)

# The rig, its loss in percent, and the cases that need just that.
foreach run : [
  ['memif', '0', 'EthPackets.*:EthRail.*:EthNids.*:EthTampering.*:EthReplayWindow.*:EncryptedEth/*'],
  ['memif', '1', ''],
  ['memif', '10', 'EncryptedEth/*'],
  ['bridge', '0', 'EthNetwork.*'],
  ['bridge', '1', 'EncryptedEth/*'],
  ['bridge', '10', ''],
  ['tap', '0', ''],
]
  test(
    'eth_pmd_@0@_loss_@1@'.format(run[0], run[1]),
    on_ethernet,
    args: [run[0], run[1], eth_test, '--gtest_filter=Eth/*:EthRig.*:' + run[2]],
    env: ethernet_env,
    depends: packet_loss_shim,
    suite: run[1] == '1' ? 'full' : [],
    timeout: 600,
  )
endforeach

# The cases that stop and kill a peer need a port that another process can open too.
foreach run : [['memif', '10', 'On/*-On/Faults.*', []], ['bridge', '1', 'On/*', ['full']]]
  test(
    'node_eth_@0@_loss_@1@'.format(run[0], run[1]),
    on_ethernet,
    args: [run[0], run[1], node_test, '--gtest_filter=' + run[2]],
    env: ethernet_env,
    depends: [packet_loss_shim, server_process],
    suite: run[3],
    timeout: 600,
  )
endforeach

test(
  'node_eth_steady_state',
  on_ethernet,
  args: ['memif', '1', node_programs['steady_state']],
  env: ethernet_env,
  depends: packet_loss_shim,
  timeout: 300,
)
