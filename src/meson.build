sources = []

subdir('base')
subdir('rings')
subdir('lcore')
subdir('slowpath')
subdir('verbs')
subdir('ib_pmd')
subdir('tcp_pmd')
subdir('shm_pmd')

subdir('memory')
subdir('rails')
subdir('discovery')
subdir('session')
subdir('node')

public_headers = include_directories('../include')
private_headers = include_directories('.')
libraries = [dpdk, fmt, hwloc, json, rdmacm, sodium, tbb, threads, verbs, yaml]

core = static_library(
  'railyard-core',
  sources,
  include_directories: [public_headers, private_headers],
  dependencies: libraries,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)

# For the programs and the tests, which also use what is not public.
core_dep = declare_dependency(
  link_with: core,
  include_directories: [public_headers, private_headers],
  dependencies: libraries,
)

library = shared_library(
  'railyard',
  link_whole: core,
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
