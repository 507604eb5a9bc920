public_headers = include_directories('../include')
private_headers = include_directories('.')
libraries = [dpdk, expat, fmt, hwloc, json, openssl, rdmacm, tbb, threads, verbs, yaml]
libraries += prometheus
# Only their headers: each is loaded when a device needs it.
foreach late : [efa, mlx5, umad]
  libraries += late.partial_dependency(compile_args: true, includes: true)
endforeach

# The project's default_options again, since a subproject would get its parent's.
layer_options = ['cpp_std=c++20', 'unity=on', 'unity_size=64']

# Each folder sets `sources`, and may set `extra` dependencies.
layers = [
  'base',
  'rings',
  'lcore',
  'slowpath',
  'pmd',
  'path_cache',
  'verbs',
]
foreach line : import('fs').read('base/drivers.inc').split('\n')
  if line.startswith('RAILYARD_DRIVER(')
    layers += line.split(',')[1].strip() + '_pmd'
  endif
endforeach
layers += [
  'rails',
  'gpudirect',
  'memory',
  'discovery',
  'stream',
  'operations',
  'messages',
  'rma',
  'session',
  'config',
  'monitor',
  'worker',
  'connect',
  'node',
  'api',
  'c_api',
]

parts = []
foreach layer : layers
  extra = []
  subdir(layer)
  parts += static_library(
    layer,
    sources,
    include_directories: [public_headers, private_headers],
    dependencies: libraries + extra,
    gnu_symbol_visibility: 'inlineshidden',
    override_options: meson.is_subproject() ? layer_options : [],
    pic: true,
  )
endforeach
core = static_library('railyard-core', link_whole: parts, build_by_default: false)

# For the programs and the tests, which also use what is not public.
core_dep = declare_dependency(
  link_with: core,
  include_directories: [public_headers, private_headers],
  dependencies: libraries,
)

exports = meson.current_source_dir() / 'exports.map'
public_library = shared_library(
  'railyard',
  link_whole: parts,
  dependencies: libraries,
  link_args: '-Wl,--version-script=' + exports,
  link_depends: exports,
  # docs/installing.md says what may change without raising it.
  soversion: 1,
  version: meson.project_version(),
  install: not get_option('python'),
)
railyard_dep = declare_dependency(link_with: public_library, include_directories: public_headers)
