# The benchmarks need none of the test libraries.
subdir('bench')

gtest = dependency('gtest', main: true, required: get_option('tests'), include_type: 'system')
gmock = dependency('gmock', required: get_option('tests'), include_type: 'system')
rapidcheck = cpp.find_library('rapidcheck', required: get_option('tests'))
if not (gtest.found() and gmock.found() and rapidcheck.found())
  subdir_done()
endif

# What is tested keeps its own optimisation, and the tests only need to compile quickly. Optimising
# them under a sanitizer would double that time.
is_quick_build = get_option('b_sanitize') != 'none' or get_option('optimization') in ['0', '1']
test_optimisation = is_quick_build ? '-O0' : '-O1'

test_dep = declare_dependency(
  compile_args: test_optimisation,
  include_directories: include_directories('.'),
  dependencies: [core_dep, gtest, gmock, rapidcheck],
)

in_guest = find_program('rigs/in-guest')
on_model = find_program('rigs/on-model')
guest_limits = {'VM_TIMEOUT': '1800'}

python = find_program('python3')
harness = ['-B', files('apps/harness.py')]

# A test's suite says in which build tools/check runs it:
#   (none)     under ASan and UBSan
#   threads    there, and also under ThreadSanitizer
#   optimised  in the optimised build instead
#   full       in the optimised build, and only for `tools/check --full`
#   package    likewise, but in a stage of its own
# Tests run several at a time. A long one has a priority, so that it is not the last to start.
subdir('rigs/vnic')
subdir('rigs/cuda')
subdir('api')
subdir('c_api')
subdir('base')
subdir('lcore')
subdir('rails')
subdir('memory')
subdir('discovery')
subdir('session')
subdir('fuzz')
subdir('golden')
subdir('sim')
subdir('node')
subdir('pmd')
subdir('tcp_pmd')
subdir('rings')
subdir('shm_pmd')
subdir('path_cache')
subdir('ib_pmd')
subdir('efa_pmd')
subdir('verbs')
subdir('eth_pmd')
subdir('gpudirect')
subdir('nixl')
subdir('apps')
subdir('libfabric')
subdir('soak')
subdir('tools')
subdir('packaging')
