gtest = dependency('gtest', main: true, required: get_option('tests'), include_type: 'system')
gmock = dependency('gmock', required: get_option('tests'), include_type: 'system')
rapidcheck = cpp.find_library('rapidcheck', required: get_option('tests'))
if not (gtest.found() and gmock.found() and rapidcheck.found())
  subdir_done()
endif

test_dep = declare_dependency(
  # What is tested keeps its own optimisation; the tests only need to compile quickly.
  compile_args: '-O1',
  include_directories: include_directories('.'),
  dependencies: [core_dep, gtest, gmock, rapidcheck],
)

in_guest = find_program('rigs/in-guest')
on_model = find_program('rigs/on-model')
guest_limits = {'VM_TIMEOUT': '900'}

# Each folder adds its programs. The suite `threads` also runs under ThreadSanitizer, the suite
# `guest` boots a Soft-RoCE guest, the suite `once` is too long to repeat under the sanitizers, and
# the suite `package` is a stage of its own.
subdir('rigs/vnic')
subdir('rigs/cuda')
subdir('base')
subdir('lcore')
subdir('rails')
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
subdir('ib_pmd')
subdir('efa_pmd')
subdir('eth_pmd')
subdir('gpudirect')
subdir('bench')
subdir('apps')
subdir('soak')
subdir('packaging')
