project(
  'railyard',
  'cpp',
  version: '0.2.0',
  meson_version: '>=1.0',
  default_options: [
    'cpp_std=c++20',
    'buildtype=release',
    'warning_level=2',
    'b_ndebug=if-release',
    # Each layer is one translation unit: its fast path is inlined across files, and the standard
    # headers are compiled and linted once instead of a dozen times.
    'unity=on',
    'unity_size=64',
  ],
)

cpp = meson.get_compiler('cpp')
add_project_arguments(
  '-Wshadow',
  '-Wconversion',
  '-Wnon-virtual-dtor',
  '-Woverloaded-virtual',
  # GCC packs neighbouring counters into vector registers, which lengthens the fast path.
  '-fno-tree-slp-vectorize',
  '-DALLOW_EXPERIMENTAL_API',
  # DPDK's rings then use C11 atomics, which ThreadSanitizer can follow.
  '-DRTE_USE_C11_MEM_MODEL',
  language: 'cpp',
)
if cpp.get_id() == 'gcc'
  # GCC 12 can hoist a load out of a loop that stores to the same field through a pointer, if the
  # loop names that field in two ways. Emptying an array of intrusive lists then never ends.
  add_project_arguments('-fno-tree-loop-im', language: 'cpp')
endif
if get_option('b_sanitize') == 'thread'
  # GCC warns that ThreadSanitizer cannot follow the fences in DPDK's RCU.
  add_project_arguments(cpp.get_supported_arguments('-Wno-tsan'), language: 'cpp')
endif

# Meson alone would stop at the first library that is missing, and name no package.
missing = []
foreach library, package : {
  'expat': 'libexpat1-dev',
  'fmt': 'libfmt-dev',
  'hwloc': 'libhwloc-dev',
  'libdpdk': 'libdpdk-dev',
  'libibumad': 'libibumad-dev',
  'libibverbs': 'libibverbs-dev',
  'librdmacm': 'librdmacm-dev',
  'nlohmann_json': 'nlohmann-json3-dev',
  'openssl': 'libssl-dev',
  'prometheus-cpp-core': 'prometheus-cpp-dev',
  'tbb': 'libtbb-dev',
  'yaml-cpp': 'libyaml-cpp-dev',
}
  if not dependency(library, required: false, allow_fallback: true).found()
    missing += package
  endif
endforeach
if missing.length() > 0
  missing += find_program('pkg-config', required: false).found() ? [] : ['pkg-config']
  error('Packages are missing. On Debian, run: apt-get install ' + ' '.join(missing))
endif

# As system headers, so that their warnings are not ours.
dpdk = dependency('libdpdk', version: '>=22.11', include_type: 'system')
expat = dependency('expat', include_type: 'system')
fmt = dependency('fmt', include_type: 'system')
hwloc = dependency('hwloc', include_type: 'system')
json = dependency('nlohmann_json', include_type: 'system')
openssl = dependency('openssl', version: '>=3.0', include_type: 'system')
prometheus = dependency('prometheus-cpp-core', include_type: 'system')
tbb = dependency('tbb', include_type: 'system')
threads = dependency('threads')
verbs = dependency('libibverbs', include_type: 'system')
rdmacm = dependency('librdmacm', include_type: 'system')
efa = dependency('libefa', include_type: 'system')
mlx5 = dependency('libmlx5', include_type: 'system')
umad = dependency('libibumad', include_type: 'system')
# An enumerator, which the preprocessor cannot see.
if cpp.has_header_symbol('infiniband/efadv.h', 'EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE', dependencies: efa)
  add_project_arguments('-DRAILYARD_EFADV_HAS_WRITE', language: 'cpp')
endif
# Only the header: libcuda is loaded at run time.
cuda = disabler()
if get_option('cuda').allowed()
  cuda_path = run_command('sh', '-c', 'printf %s "${CUDA_PATH:-/usr/local/cuda}"', check: true).stdout()
  cuda_args = ['-isystem', cuda_path / 'include']
  # The newest call that is used, from CUDA 12.1.
  if cpp.has_header_symbol('cuda.h', 'cuCtxSetFlags', args: cuda_args, required: get_option('cuda'))
    cuda = declare_dependency(compile_args: cuda_args, dependencies: dependency('dl'))
  endif
endif
yaml = dependency('yaml-cpp', include_type: 'system')

subdir('src')
meson.override_dependency('railyard', railyard_dep)
if meson.is_subproject()
  subdir_done()
elif get_option('python')
  subdir('python')
  subdir_done()
endif

subdir('examples')
subdir('apps')
subdir('plugins')
subdir('packaging')
subdir('tests')
