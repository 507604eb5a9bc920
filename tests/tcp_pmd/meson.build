test(
  'tcp_pmd',
  executable(
    'tcp_pmd_test',
    files('network_test.cpp', 'rail_test.cpp', 'stream_test.cpp', 'tampering_test.cpp'),
    dependencies: conformance_dep,
    build_by_default: false,
  ),
  timeout: 600,
)
