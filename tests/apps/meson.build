test(
  'apps',
  executable(
    'apps_test',
    'checker_test.cpp',
    'files_test.cpp',
    'services_test.cpp',
    dependencies: [apps_dep, test_dep],
    build_by_default: false,
  ),
  suite: 'threads',
  timeout: 300,
)

test(
  'doctor',
  executable(
    'doctor_test',
    'doctor_checks_test.cpp',
    'doctor_peer_test.cpp',
    dependencies: [doctor_dep, test_dep],
    build_by_default: false,
  ),
)

test(
  'top',
  executable('top_test', 'top_test.cpp', dependencies: [top_dep, test_dep], build_by_default: false),
)

fan_in = executable('fan_in', 'fan_in.cpp', dependencies: apps_dep, build_by_default: false)
idle_peer = executable('idle_peer', 'idle_peer.cpp', dependencies: core_dep, build_by_default: false)
odd_peer = executable('odd_peer', 'odd_peer.cpp', dependencies: core_dep, build_by_default: false)
programs_env = vnic_env + ethernet_env + {
  'PROGRAMS': meson.project_build_root() / 'apps',
  'IDLE_PEER': idle_peer.full_path(),
}

# Without cuda.h there is no stand-in, and the cases that need it are skipped.
gpu_env = {}
gpu_programs = [kv_transfer, vnic_model]
bundled = []
if not is_disabler(cuda_stand_in)
  gpu_env = cuda_env + {'CUDA_STAND_IN': cuda_stand_in.full_path()}
  gpu_programs += cuda_stand_in
  bundled = [gpu_test, server_process]
endif

# Each runs SUBJECT_test.py on the programs. The classes or cases in `apart` run as tests of their
# own, because they belong in another suite or because the whole would take too long. One that must
# have the cores to itself, to measure anything at all, runs `alone`.
subjects = {
  'daemon': {'apart': {'Lifetime.test_it_is_small_when_idle': 'optimised'}},
  'settings': {},
  'eal': {'apart': {'LargeNode': 'full'}, 'needs': gpu_programs, 'env': gpu_env},
  'tool': {},
  'topo': {},
  'examples': {'needs': [kv_service, event_loop]},
  'cp': {'suite': 'optimised'},
  'cp_faults': {},
  'perf': {
    'suite': 'optimised',
    'apart': {
      'Verified': 'optimised',
      'VerifiedOverTcp': 'optimised',
      'VerifiedWithoutAttach': 'full',
    },
  },
  'pattern': {'suite': 'full'},
  'monitoring': {'needs': odd_peer},
  'top': {},
  'idle': {'needs': idle_peer},
  'rails': {
    'suite': 'optimised',
    'apart': {
      'Cuts': 'optimised',
      'OneWayLoss': 'full',
      'Outages': 'optimised',
      'Changes': 'optimised',
    },
  },
  'congestion': {
    'suite': 'optimised',
    'apart': {'PausesOnXrc': 'full', 'PausesOnEfa': 'full', 'Bottleneck': 'full'},
    'needs': [fan_in, vnic_model],
    'env': {'FAN_IN': fan_in.full_path()},
  },
  'lanes': {'suite': 'optimised', 'needs': vnic_model},
  'libraries': {'suite': 'optimised', 'needs': vnic_model},
  'hotplug': {'suite': 'optimised', 'needs': vnic_model},
  'addresses': {'suite': 'optimised'},
  'encryption': {'suite': 'optimised'},
  'proxies': {'suite': 'optimised'},
  'shared_subnet': {'suite': 'optimised', 'apart': {'Losses': 'full'}},
  'containers': {'suite': 'optimised'},
  'cluster': {'suite': 'full'},
  'efa': {
    'suite': 'optimised',
    'needs': vnic_model,
    'apart': {
      'VerifiedByRead': 'full',
      'VerifiedByReadOnFour': 'full',
      'VerifiedByFrames': 'full',
      'VerifiedByFramesOnFour': 'full',
      'VerifiedByWrite': 'full',
      'CutsByWrite': 'full',
      'CutsByFrames': 'full',
    },
  },
  'mlx5': {
    'suite': 'optimised',
    'needs': vnic_model,
    'apart': {
      'RcDirect.test_counters_wrap': 'full',
      'RcVerbs': 'full',
      'XrcDirect': 'full',
      'XrcVerbs': 'full',
      'WithoutIp': 'full',
    },
  },
  'gpu': {
    'needs': gpu_programs,
    'env': gpu_env,
    'apart': {'OverTcp': 'full', 'OverEfa': 'full', 'OverMlx5': 'full'},
  },
  'doctor': {'suite': 'optimised', 'needs': gpu_programs, 'env': gpu_env},
  'bundle': {'suite': 'full', 'needs': [gpu_programs, bundled], 'env': gpu_env},
  'bundle_pair': {
    'suite': 'full',
    'needs': [gpu_programs, bundled],
    'env': gpu_env,
    'apart': {'OnEfa': 'full', 'OnMlx5': 'full'},
  },
  'cp_bench': {'suite': 'full'},
  'encrypt_bench': {'suite': 'full', 'needs': bench_programs},
  'eth_bench': {'suite': 'full', 'needs': packet_loss_shim},
  'gpu_bench': {'suite': 'full', 'needs': gpu_programs, 'env': gpu_env},
  'scale': {'suite': 'full', 'needs': [bench_programs, vnic_model]},
  'compare': {'suite': 'full', 'alone': true, 'needs': bench_programs},
}
foreach subject, plan : subjects
  module = subject + '_test'
  alone = plan.get('alone', false)
  rest = [module]
  runs = []
  foreach part, suite : plan.get('apart', {})
    rest += f'--without=@module@.@part@'
    runs += [[f'@subject@-@part@', f'@module@.@part@', suite]]
  endforeach
  foreach run : runs + [[subject, rest, plan.get('suite', [])]]
    test(
      'programs-' + run[0],
      python,
      args: [harness, run[1]],
      env: programs_env + plan.get('env', {}),
      depends: [programs, plan.get('needs', [])],
      suite: run[2],
      protocol: 'tap',
      is_parallel: not alone,
      priority: alone ? -1 : 1,
      timeout: 1200,
    )
  endforeach
endforeach

test(
  'programs-ib',
  in_guest,
  args: [
    ['env', 'PROGRAMS=' + meson.project_build_root() / 'apps', python.full_path(), harness],
    ['ib_test', 'ib_rails_test', 'ib_doctor_test'],
  ],
  env: guest_limits,
  depends: programs,
  protocol: 'tap',
  suite: 'full',
  priority: 2,
  timeout: 2000,
)

test(
  'programs-ib-bundle',
  in_guest,
  args: [
    ['env', 'PROGRAMS=' + meson.project_build_root() / 'apps'],
    gpu_env.has_key('CUDA_STAND_IN') ? 'CUDA_STAND_IN=' + gpu_env['CUDA_STAND_IN'] : [],
    [python.full_path(), harness, 'ib_bundle_test'],
  ],
  env: guest_limits,
  depends: [programs, gpu_programs, bundled],
  protocol: 'tap',
  suite: 'full',
  priority: 2,
  timeout: 2000,
)

# The rig, its loss in percent, the class in eth_test.py, and the suite.
foreach run : [
  ['memif', '0', 'Verified', 'optimised'],
  ['memif', '0', 'OnMemif', 'optimised'],
  ['memif', '0', 'CloudNics', 'optimised'],
  ['memif', '0', 'SlowLink', 'full'],
  ['memif', '1', 'Verified', 'full'],
  ['memif', '10', 'Verified', 'full'],
  ['bridge', '0', 'OnABridge', []],
  ['bridge', '0', 'SharedNic', []],
  ['bridge', '0', 'Verified', 'full'],
  ['bridge', '1', 'Verified', 'full'],
  ['bridge', '10', 'Verified', 'full'],
]
  test(
    'programs-eth-@0@-loss-@1@-@2@'.format(run[0], run[1], run[2]),
    on_ethernet,
    args: [run[0], run[1], python.full_path(), harness, 'eth_test.' + run[2]],
    env: programs_env,
    depends: [programs, packet_loss_shim, nic_shim],
    suite: run[3],
    priority: 1,
    timeout: 1200,
  )
endforeach
