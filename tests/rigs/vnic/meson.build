# The model stands in for hardware and is loaded into programs that are not ours, so it is never
# instrumented. tools/vnic compiles the same files when there is no build folder.
vnic_plain = ['-fno-sanitize=all']
vnic_dep = declare_dependency(
  compile_args: vnic_plain,
  link_args: vnic_plain,
  include_directories: include_directories('.'),
  dependencies: [threads, verbs.partial_dependency(compile_args: true, includes: true)],
)

vnic_launcher = executable(
  'vnic-launcher',
  'core/fabric.cpp',
  'core/host.cpp',
  'launcher/actions.cpp',
  'launcher/folder.cpp',
  'launcher/hardware.cpp',
  'launcher/main.cpp',
  'launcher/options.cpp',
  cpp_args: '-O1',
  dependencies: vnic_dep,
)

vnic_model = shared_library(
  'vnic',
  'cm/commands.cpp',
  'cm/manager.cpp',
  'cm/protocol.cpp',
  'core/context.cpp',
  'core/engine.cpp',
  'core/fabric.cpp',
  'core/host.cpp',
  'core/objects.cpp',
  'core/pinning.cpp',
  'core/posted_writes.cpp',
  'core/traps.cpp',
  'core/wire.cpp',
  'efa/context.cpp',
  'efa/queues.cpp',
  'efa/requester.cpp',
  'efa/responder.cpp',
  'efa/srd.cpp',
  'interfaces.cpp',
  'interpose.cpp',
  'kernel.cpp',
  'mlx5/adapters.cpp',
  'mlx5/context.cpp',
  'mlx5/doorbell.cpp',
  'mlx5/qp.cpp',
  'mlx5/queues.cpp',
  'mlx5/requester.cpp',
  'mlx5/responder.cpp',
  cpp_args: '-O2',
  gnu_symbol_visibility: 'inlineshidden',
  dependencies: [vnic_dep, dependency('dl')],
  # tools/vnic looks for the launcher beside the model, so whatever depends on one gets both.
  link_depends: vnic_launcher,
)
vnic_env = {'VNIC_MODEL': vnic_model.full_path()}

subdir('tests')
