provider_env = {
  'FI_PROVIDER': 'railyard',
  'FI_PROVIDER_PATH': meson.project_build_root() / 'plugins/libfabric',
  # Debian's libfabric links a library that would otherwise catch crashes, and leave files about.
  'IPATH_NO_BACKTRACE': '1',
}

test(
  'libfabric',
  executable(
    'libfabric_test',
    'control_test.cpp',
    'memory_test.cpp',
    'messages_test.cpp',
    'peers_test.cpp',
    include_directories: '..',
    cpp_args: ['-O0', provider_args],
    dependencies: [railyard_dep, libfabric, gtest, gmock, threads],
    build_by_default: false,
  ),
  env: provider_env + cuda_env + {'RAILYARD_KEY': 'the key of the tests', 'RAILYARD_LISTEN': '127.0.0.1:0'},
  depends: [fabric_provider, is_disabler(cuda_stand_in) ? [] : cuda_stand_in],
  suite: 'threads',
  timeout: 300,
)

# Ranks spin, and crawl while they must share their cores, so each judge runs alone.
foreach judge, suite : {
  'fabtests_test.Few': 'optimised',
  'fabtests_test.OnShm': 'full',
  'fabtests_test.OnTcp': 'full',
  'mpi4py_test.PointToPoint': 'optimised',
  'mpi4py_test.Everything': 'full',
  'hpcc_test.Cuts': 'optimised',
  'hpcc_test.OnShm': 'full',
  'hpcc_test.OnTcp': 'full',
  'hpcc_test.OnEfa': 'full',
  'hpcc_test.OnMlx5': 'full',
  'mpi_bench_test.Benchmark': 'full',
}
  test(
    'libfabric-' + judge.replace('_test.', '-'),
    python,
    args: [harness, judge],
    env: provider_env + vnic_env + {
      'PROGRAMS': meson.project_build_root() / 'apps',
      'PYTHONPATH': meson.current_source_dir(),
    },
    depends: [fabric_provider, vnic_model],
    suite: suite,
    protocol: 'tap',
    is_parallel: false,
    priority: -1,
    timeout: 1200,
  )
endforeach
