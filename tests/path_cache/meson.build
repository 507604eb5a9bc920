test(
  'path_cache',
  executable(
    'path_cache_test',
    'lookup_test.cpp',
    'mad_test.cpp',
    'sharing_test.cpp',
    'updater_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  suite: 'threads',
  timeout: 300,
)

umad_shim = shared_module(
  'umad_shim',
  '../rigs/umad_shim.cpp',
  dependencies: dependency('libibumad', include_type: 'system'),
  # OpenSM loads it too.
  override_options: ['b_sanitize=none'],
  build_by_default: false,
)
path_client = executable(
  'path_client',
  'path_client.cpp',
  dependencies: [railyard_dep, threads],
  build_by_default: false,
)
port_event_probe = executable(
  'port_event_probe',
  'port_event_probe.cpp',
  dependencies: core_dep,
  build_by_default: false,
)
# For tools/path-bench.
executable(
  'path_bench',
  'path_bench.cpp',
  include_directories: '..',
  dependencies: core_dep,
  build_by_default: false,
)
test(
  'path_cache_opensm',
  python,
  args: [harness, 'subnet_test'],
  env: {
    'PYTHONPATH': meson.current_source_dir(),
    'PROGRAMS': meson.project_build_root() / 'apps',
    'PATH_CLIENT': path_client.full_path(),
    'PORT_EVENT_PROBE': port_event_probe.full_path(),
    'UMAD_SHIM': umad_shim.full_path(),
  },
  depends: [programs, path_client, port_event_probe, umad_shim],
  suite: 'optimised',
  protocol: 'tap',
  priority: 1,
  timeout: 1200,
)
