vnic_test_dep = declare_dependency(
  compile_args: test_optimisation,
  include_directories: include_directories('..'),
  dependencies: [verbs, dependency('libefa', include_type: 'system'), threads],
)
vnic_peer = executable(
  'vnic_peer',
  'endpoint.cpp',
  'peer.cpp',
  dependencies: vnic_test_dep,
  build_by_default: false,
)
vnic_test = executable(
  'vnic_test',
  'control_test.cpp',
  'endpoint.cpp',
  'fault_test.cpp',
  'fixture.cpp',
  'registration_test.cpp',
  'tool.cpp',
  'transfer_test.cpp',
  dependencies: [vnic_test_dep, gtest],
  build_by_default: false,
)
vnic_test_env = vnic_env + {'PEER': vnic_peer.full_path()}

# Each needs a host of its own: the options, and the suites that run there.
vnic_hosts = {
  'vnic-events': [[], 'Events.*'],
  'vnic-in-order': [['--in-order'], 'InOrder.*'],
  'vnic-late-writes': [['--late-writes', '600000'], 'LateWrites.*'],
  'vnic-long-timeout': [['--timeout', '600000', '--ignore-rdma-qkeys'], 'LongTimeout.*:RdmaQkeys.*'],
  'vnic-pages': [['--untouched'], 'Pages.*'],
  'vnic-read': [['--generation', 'read'], 'ReadGeneration.*'],
  'vnic-send': [['--generation', 'send'], 'SendGeneration.*'],
  'vnic-slow-registration': [
    ['--mr-time', '20000', '--page-time', '1000', '--max-mr-size', '1048576'],
    'SlowRegistration.*',
  ],
  'vnic-switches': [['--switch', '0,1', '--timeout', '50'], 'Switches.*:Removal.*'],
  'vnic-write': [['--timeout', '50', '--late-writes', '0'], 'Writes.*'],
}
vnic_others = []
foreach name, host : vnic_hosts
  vnic_others += host[1]
endforeach
vnic_hosts += {
  'vnic': [['--max-ah', '4', '--max-mr', '8', '--timeout', '50'], '-' + ':'.join(vnic_others)],
}
foreach name, host : vnic_hosts
  # rdma-core 44 has no RDMA write.
  library = name.contains('write') ? 'current' : 'system'
  test(
    name,
    on_model,
    args: [library, '--device', 'efa:2', host[0], '--', vnic_test, '--gtest_filter=' + host[1]],
    env: vnic_test_env,
    depends: [vnic_model, vnic_peer],
    suite: name == 'vnic-events' ? ['threads'] : [],
    timeout: 300,
  )
endforeach

vnic_mlx5_test = executable(
  'vnic_mlx5_test',
  'mlx5/cm_test.cpp',
  'mlx5/direct_test.cpp',
  'mlx5/end.cpp',
  'mlx5/ordering_test.cpp',
  'mlx5/outage_test.cpp',
  'mlx5/port_test.cpp',
  'mlx5/verbs_test.cpp',
  'tool.cpp',
  dependencies: [vnic_test_dep, gtest, rdmacm, dependency('libmlx5', include_type: 'system')],
  build_by_default: false,
)
vnic_hosts = {
  'vnic-mlx5-late-writes': [['--late-writes', '600000'], 'LateWrites.*'],
  'vnic-mlx5-lossy': [['--cm-loss', '20', '--timeout', '80'], 'Disordered.*:Lossy.*:Writes.*'],
  'vnic-mlx5-lacking': [
    ['--max-qp', '4', '--no-ip', '--no-xrc', '--no-blueflame', '--no-thread-domains'],
    'Lacking.*',
  ],
  'vnic-mlx5-removal': [[], 'Removal.*'],
  'vnic-mlx5-relaxed-only': [['--relaxed-only'], 'RelaxedOnly.*'],
  'vnic-mlx5-roce': [
    [
      ['--roce', '--gid-holes', '2', '--mtu', '4096,1024', '--bond', '2', '--speed', 'hdr,ndr'],
      ['--name', 'mlx5_0,mlx5_1', '--timeout', '80'],
    ],
    'Roce.*:RoceCm.*',
  ],
  'vnic-mlx5-virtual': [['--virtual-function', '--grh-required'], 'VirtualFunction.*'],
  'vnic-mlx5-one-subnet': [['--one-ip-subnet'], 'OneIpSubnet.*'],
  'vnic-mlx5-reset': [['--absent', 'mlx5_1', '--timeout', '80'], 'Reset.*'],
}
vnic_others = []
foreach name, host : vnic_hosts
  vnic_others += host[1]
endforeach
vnic_hosts += {
  'vnic-mlx5': [['--in-order', '--late-writes', '0', '--timeout', '80'], '-' + ':'.join(vnic_others)],
}
foreach name, host : vnic_hosts
  test(
    name,
    on_model,
    args: [
      ['system', '--device', 'mlx5:2', host[0], '--'],
      [vnic_mlx5_test, '--gtest_filter=' + host[1]],
    ],
    env: vnic_test_env,
    depends: vnic_model,
    timeout: 300,
  )
endforeach

# The launcher, and then other people's programs as judges of the model.
foreach subject : ['tool', 'programs', 'mlx5_programs']
  test(
    'vnic-' + subject,
    python,
    args: [harness, 'vnic_@0@_test'.format(subject)],
    env: vnic_test_env + {
      'VNIC': meson.project_source_root() / 'tools/vnic',
      'PROGRAMS': '/usr/bin',
      'PYTHONPATH': meson.current_source_dir(),
    },
    depends: vnic_model,
    suite: 'full',
    protocol: 'tap',
    timeout: 600,
  )
endforeach
