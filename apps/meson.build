cli11 = dependency('CLI11', include_type: 'system')

# What the programs share, and what the tests reach without a process.
apps_library = static_library(
  'railyard-apps',
  'common/command_line.cpp',
  'common/interrupts.cpp',
  'common/json.cpp',
  'common/output.cpp',
  'common/systemd.cpp',
  'files/client.cpp',
  'files/exports.cpp',
  'files/file.cpp',
  'files/helper.cpp',
  'files/protocol.cpp',
  'files/server.cpp',
  'perf/checker.cpp',
  'perf/client.cpp',
  'perf/histogram.cpp',
  'perf/memory.cpp',
  'perf/own_peer.cpp',
  'perf/plan.cpp',
  'perf/protocol.cpp',
  'perf/row.cpp',
  'perf/run.cpp',
  'perf/sender.cpp',
  'perf/series.cpp',
  'perf/server.cpp',
  'perf/side.cpp',
  cpp_args: '-DRAILYARD_VERSION="@0@"'.format(meson.project_version()),
  dependencies: [core_dep, cli11],
)
apps_dep = declare_dependency(
  link_with: apps_library,
  include_directories: include_directories('.'),
  dependencies: core_dep,
)

programs = [
  executable('railyardd', 'railyardd.cpp', dependencies: apps_dep, install: true),
  executable('railyard-perf', 'railyard_perf.cpp', dependencies: apps_dep, install: true),
  executable(
    'railyard',
    'railyard.cpp',
    'tool/config.cpp',
    'tool/cp.cpp',
    'tool/discover.cpp',
    'tool/fault.cpp',
    'tool/local_node.cpp',
    'tool/net.cpp',
    'tool/paths.cpp',
    'tool/ping.cpp',
    'tool/status.cpp',
    'tool/topo.cpp',
    dependencies: apps_dep,
    install: true,
  ),
]
