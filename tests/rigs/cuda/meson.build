cuda_env = {'LD_LIBRARY_PATH': meson.current_build_dir()}

if is_disabler(cuda)
  cuda_stand_in = disabler()
  test(
    'cuda_stand_in',
    find_program('sh'),
    args: ['-c', 'echo "skipped: this build has no cuda.h"; exit 77'],
  )
  subdir_done()
endif

# The linter looks for its settings above the unity file.
configure_file(input: '.clang-tidy', output: '.clang-tidy', configuration: {'': ''})

# Like vnic, it stands in for hardware and is never instrumented.
cuda_stand_in = shared_library(
  'cuda',
  'allocations.cpp',
  'block.cpp',
  'control.cpp',
  'copies.cpp',
  'devices.cpp',
  'driver.cpp',
  'ipc.cpp',
  'memory.cpp',
  'nic.cpp',
  'scheduler.cpp',
  'settings.cpp',
  'streams.cpp',
  'vmm.cpp',
  soversion: '1',
  cpp_args: ['-O1', vnic_plain],
  # Its threads and vnic's mappings can outlive a dlclose.
  link_args: [
    '-Wl,-z,nodelete',
    '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
    vnic_plain,
  ],
  link_depends: 'exports.map',
  dependencies: [cuda, threads],
)

subdir('tests')
