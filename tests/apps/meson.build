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

# These run the programs themselves, whose workers spin: so one at a time.
python = find_program('python3')
subjects = ['daemon', 'settings', 'containers', 'examples', 'tool', 'cp', 'cp_faults', 'perf']
foreach subject : subjects + ['pattern', 'cluster', 'topo', 'rails', 'efa', 'mlx5']
  test(
    'programs-' + subject,
    python,
    args: ['-B', files('harness.py'), subject + '_test'],
    env: vnic_env + {
      'PROGRAMS': meson.project_build_root() / 'apps',
      'SANITIZERS': get_option('b_sanitize'),
    },
    depends: [programs, vnic_model, kv_service, event_loop],
    suite: subject in ['containers', 'cp', 'perf', 'cluster', 'rails', 'efa', 'mlx5'] ? ['once'] : [],
    protocol: 'tap',
    is_parallel: false,
    timeout: 1200,
  )
endforeach

test(
  'programs-ib',
  in_guest,
  args: [
    'env',
    'PROGRAMS=' + meson.project_build_root() / 'apps',
    python.full_path(),
    '-B',
    files('harness.py'),
    'ib_test',
    'ib_rails_test',
    'ib_doctor_test',
  ],
  env: guest_limits,
  depends: programs,
  protocol: 'tap',
  suite: 'guest',
  is_parallel: false,
  timeout: 2000,
)

# The rig, its loss in percent, and the cases that need just that.
foreach run : [
  ['memif', '0', ['eth_test.OnMemif']],
  ['memif', '1', []],
  ['memif', '10', []],
  ['bridge', '0', ['eth_test.OnABridge']],
  ['bridge', '1', []],
  ['bridge', '10', []],
]
  test(
    'programs-eth-@0@-loss-@1@'.format(run[0], run[1]),
    on_ethernet,
    args: [run[0], run[1], python.full_path(), '-B', files('harness.py'), 'eth_test.Verified', run[2]],
    env: ethernet_env + {'PROGRAMS': meson.project_build_root() / 'apps'},
    depends: [programs, packet_loss_shim],
    suite: run[0] == 'bridge' and run[1] == '0' ? [] : 'once',
    is_parallel: false,
    timeout: 1200,
  )
endforeach

test(
  'programs-eth_bench',
  python,
  args: ['-B', files('harness.py'), 'eth_bench_test'],
  env: {'PROGRAMS': meson.project_build_root() / 'apps'},
  depends: [programs, packet_loss_shim],
  suite: 'once',
  protocol: 'tap',
  is_parallel: false,
  timeout: 600,
)

test(
  'programs-scale',
  python,
  args: ['-B', files('harness.py'), 'scale_test', 'compare_test'],
  env: {'PROGRAMS': meson.project_build_root() / 'apps'},
  depends: [programs, bench_programs],
  suite: 'once',
  protocol: 'tap',
  is_parallel: false,
  timeout: 1200,
)

idle_peer = executable('idle_peer', 'idle_peer.cpp', dependencies: core_dep, build_by_default: false)
test(
  'programs-idle',
  python,
  args: ['-B', files('harness.py'), 'idle_test'],
  env: {'PROGRAMS': meson.project_build_root() / 'apps', 'IDLE_PEER': idle_peer.full_path()},
  depends: [programs, idle_peer],
  protocol: 'tap',
  is_parallel: false,
  timeout: 1200,
)

odd_peer = executable('odd_peer', 'odd_peer.cpp', dependencies: core_dep, build_by_default: false)
test(
  'programs-monitoring',
  python,
  args: ['-B', files('harness.py'), 'monitoring_test', 'top_test'],
  env: {'PROGRAMS': meson.project_build_root() / 'apps'},
  depends: [programs, odd_peer],
  protocol: 'tap',
  is_parallel: false,
  timeout: 1200,
)

# Without cuda.h there is no stand-in, and the cases that need it are skipped.
gpu_env = vnic_env + {'PROGRAMS': meson.project_build_root() / 'apps'}
gpu_programs = [programs, kv_transfer, vnic_model]
if not is_disabler(cuda_stand_in)
  gpu_env += cuda_env + {'CUDA_STAND_IN': cuda_stand_in.full_path()}
  gpu_programs += [cuda_stand_in, gpu_test, server_process]
endif
foreach subject, suite : {'gpu': [], 'doctor': ['once'], 'cp_bench': ['once'], 'gpu_bench': ['once'], 'bundle': ['once']}
  test(
    'programs-' + subject,
    python,
    args: ['-B', files('harness.py'), subject + '_test'],
    env: gpu_env,
    depends: gpu_programs,
    suite: suite,
    protocol: 'tap',
    is_parallel: false,
    timeout: 1200,
  )
endforeach
