test(
  'shm_pmd',
  executable(
    'shm_pmd_test',
    files(
      'chooser_test.cpp',
      'lane_test.cpp',
      'payload_writer_test.cpp',
      'process_test.cpp',
      'rail_test.cpp',
    ),
    dependencies: conformance_dep,
    build_by_default: false,
  ),
  timeout: 600,
)
