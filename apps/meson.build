cli11 = dependency('CLI11', include_type: 'system')
xxhash = dependency('libxxhash', version: '>=0.8', include_type: 'system')
if cpp.has_header('xxh_x86dispatch.h') and cpp.has_function('XXH3_128bits_dispatch', dependencies: xxhash)
  xxhash = declare_dependency(compile_args: '-DRAILYARD_XXHASH_DISPATCHES', dependencies: xxhash)
endif

# What the programs share, and what the tests reach without a process.
apps_library = static_library(
  'railyard-apps',
  'common/command_line.cpp',
  'common/interrupts.cpp',
  'common/json.cpp',
  'common/output.cpp',
  'common/survey.cpp',
  'common/systemd.cpp',
  'files/client.cpp',
  'files/committer.cpp',
  'files/disk.cpp',
  'files/disk_sink.cpp',
  'files/end.cpp',
  'files/exports.cpp',
  'files/helper.cpp',
  'files/listing.cpp',
  'files/memory.cpp',
  'files/packet.cpp',
  'files/partial.cpp',
  'files/protocol.cpp',
  'files/root.cpp',
  'files/server.cpp',
  'files/sink.cpp',
  'files/source.cpp',
  'files/tree.cpp',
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
  dependencies: [core_dep, cli11, xxhash],
)
apps_dep = declare_dependency(
  link_with: apps_library,
  include_directories: include_directories('.'),
  dependencies: core_dep,
)

doctor_library = static_library(
  'railyard-doctor',
  'doctor/chosen_ports.cpp',
  'doctor/eal_arguments.cpp',
  'doctor/examine.cpp',
  'doctor/finding.cpp',
  'doctor/gather_attach.cpp',
  'doctor/gather_gpus.cpp',
  'doctor/gather_key.cpp',
  'doctor/gather_layout.cpp',
  'doctor/gather_memory.cpp',
  'doctor/gather_rdma.cpp',
  'doctor/judge.cpp',
  'doctor/judge_attach.cpp',
  'doctor/judge_devices.cpp',
  'doctor/judge_gpus.cpp',
  'doctor/judge_lcores.cpp',
  'doctor/judge_memory.cpp',
  'doctor/judge_node.cpp',
  'doctor/judge_peer.cpp',
  'doctor/judge_ports.cpp',
  'doctor/matrix.cpp',
  'doctor/report_json.cpp',
  'doctor/report_text.cpp',
  'doctor/sysfs.cpp',
  'doctor/trial_node.cpp',
  dependencies: apps_dep,
)
doctor_dep = declare_dependency(link_with: doctor_library, dependencies: apps_dep)

top_library = static_library(
  'railyard-top',
  'top/grid.cpp',
  'top/line_rate.cpp',
  'top/view.cpp',
  dependencies: apps_dep,
)
top_dep = declare_dependency(link_with: top_library, dependencies: apps_dep)

programs = [
  executable('railyardd', 'railyardd.cpp', dependencies: apps_dep, install: true),
  executable('railyard-perf', 'railyard_perf.cpp', dependencies: apps_dep, install: true),
  executable(
    'railyard',
    'railyard.cpp',
    'tool/config.cpp',
    'tool/cp.cpp',
    'tool/cp_display.cpp',
    'tool/discover.cpp',
    'tool/doctor.cpp',
    'tool/fault.cpp',
    'tool/local_node.cpp',
    'tool/net.cpp',
    'tool/paths.cpp',
    'tool/ping.cpp',
    'tool/status.cpp',
    'tool/top.cpp',
    'tool/topo.cpp',
    'top/screen.cpp',
    'top/terminal.cpp',
    dependencies: [doctor_dep, top_dep],
    install: true,
  ),
]
