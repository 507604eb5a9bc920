vnic_test_dep = declare_dependency(
  compile_args: '-O1',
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
  'tool.cpp',
  'transfer_test.cpp',
  dependencies: [vnic_test_dep, gtest],
  build_by_default: false,
)
vnic_test_env = vnic_env + {
  'VNIC': meson.project_source_root() / 'tools/vnic',
  'PEER': vnic_peer.full_path(),
}

# Each needs a host of its own: the options, and the cases that run there.
foreach name, host : {
  'vnic': [
    ['--max-ah', '4', '--max-mr', '8', '--timeout', '50'],
    '-Events.*:InOrder.*:LongTimeout.*:*Generation.*',
  ],
  'vnic-events': [[], 'Events.*'],
  'vnic-in-order': [['--in-order'], 'InOrder.*'],
  'vnic-long-timeout': [['--timeout', '600000'], 'LongTimeout.*'],
  'vnic-read': [['--generation', 'read'], 'ReadGeneration.*'],
  'vnic-send': [['--generation', 'send'], 'SendGeneration.*'],
}
  test(
    name,
    find_program('on-fabric'),
    args: ['--device', 'efa:2', host[0], '--', vnic_test, '--gtest_filter=' + host[1]],
    env: vnic_test_env,
    depends: [vnic_model, vnic_peer],
    suite: name == 'vnic-events' ? ['threads'] : [],
    is_parallel: false,
    timeout: 300,
  )
endforeach

vnic_mlx5_test = executable(
  'vnic_mlx5_test',
  'mlx5/cm_test.cpp',
  'mlx5/direct_test.cpp',
  'mlx5/end.cpp',
  'mlx5/verbs_test.cpp',
  'tool.cpp',
  dependencies: [vnic_test_dep, gtest, rdmacm, dependency('libmlx5', include_type: 'system')],
  build_by_default: false,
)
foreach name, host : {
  'vnic-mlx5': [['--in-order', '--timeout', '80'], '-Disordered.*:Lossy.*:Lacking.*:Removal.*'],
  'vnic-mlx5-lossy': [['--cm-loss', '20', '--timeout', '80'], 'Disordered.*:Lossy.*'],
  'vnic-mlx5-lacking': [
    ['--max-qp', '4', '--no-ip', '--no-xrc', '--no-blueflame', '--no-thread-domains'],
    'Lacking.*',
  ],
  'vnic-mlx5-removal': [[], 'Removal.*'],
}
  test(
    name,
    find_program('on-fabric'),
    args: ['--device', 'mlx5:2', host[0], '--', vnic_mlx5_test, '--gtest_filter=' + host[1]],
    env: vnic_test_env,
    depends: vnic_model,
    is_parallel: false,
    timeout: 300,
  )
endforeach

# Other people's programs are never instrumented, so once is enough.
if get_option('b_sanitize') == 'none'
  test(
    'vnic-programs',
    find_program('python3'),
    args: [
      '-B',
      files('../../../apps/harness.py'),
      'vnic_tool_test',
      'vnic_programs_test',
      'vnic_mlx5_programs_test',
    ],
    env: vnic_test_env + {'PROGRAMS': '/usr/bin', 'PYTHONPATH': meson.current_source_dir()},
    depends: vnic_model,
    protocol: 'tap',
    is_parallel: false,
    timeout: 600,
  )
endif
