sources = []

subdir('base')
subdir('rings')
subdir('lcore')
subdir('slowpath')
subdir('verbs')
subdir('ib_pmd')
subdir('tcp_pmd')
subdir('shm_pmd')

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
