libfabric = dependency('libfabric', version: '>=1.17', include_type: 'system', required: false, disabler: true)

provider_args = is_disabler(cuda) ? [] : ['-DRAILYARD_HAS_CUDA']
provider_exports = meson.current_source_dir() / 'exports.map'
fabric_provider = shared_module(
  'railyard-fi',
  'address.cpp',
  'address_vector.cpp',
  'atomics.cpp',
  'completion_queue.cpp',
  'completions.cpp',
  'counter.cpp',
  'domain.cpp',
  'endpoint.cpp',
  'errors.cpp',
  'event_queue.cpp',
  'info.cpp',
  'memory_region.cpp',
  'operations.cpp',
  'peers.cpp',
  'progress.cpp',
  'provider.cpp',
  'receives.cpp',
  'rma.cpp',
  'sends.cpp',
  cpp_args: provider_args,
  dependencies: [railyard_dep, libfabric, threads],
  gnu_symbol_visibility: 'inlineshidden',
  # libfabric unloads its providers, and EAL cannot be unloaded.
  link_args: ['-Wl,-z,nodelete', '-Wl,--version-script=' + provider_exports],
  link_depends: provider_exports,
  install: true,
  install_dir: get_option('libdir') / 'libfabric',
  install_rpath: '$ORIGIN/..',
)
