public_headers = include_directories('../include')
private_headers = include_directories('.')
libraries = [dpdk, efa, expat, fmt, hwloc, json, rdmacm, sodium, tbb, threads, verbs, yaml]

# Each folder sets `sources`, and may set `extra` dependencies.
layers = [
  'base',
  'rings',
  'lcore',
  'slowpath',
  'verbs',
  'ib_pmd',
  'efa_pmd',
  'shm_pmd',
  'tcp_pmd',
  'rails',
  'gpudirect',
  'memory',
  'discovery',
  'session',
  'node',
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
    pic: true,
  )
endforeach
core = static_library('railyard-core', link_whole: parts)

# For the programs and the tests, which also use what is not public.
core_dep = declare_dependency(
  link_with: core,
  include_directories: [public_headers, private_headers],
  dependencies: libraries,
)

library = shared_library(
  'railyard',
  link_whole: parts,
  dependencies: libraries,
  version: meson.project_version(),
  install: true,
)
railyard_dep = declare_dependency(link_with: library, include_directories: public_headers)

install_subdir('../include/railyard', install_dir: get_option('includedir'))
import('pkgconfig').generate(
  name: 'railyard',
  description: 'A polled-mode, user-space RDMA dataplane',
  libraries: ['-L${libdir}', '-lrailyard'],
)
