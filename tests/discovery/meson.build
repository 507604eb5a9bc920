test(
  'discovery',
  executable(
    'discovery_test',
    'cluster_key_test.cpp',
    'handshake_test.cpp',
    'keys_test.cpp',
    'peer_table_test.cpp',
    'peer_test.cpp',
    'rest_test.cpp',
    'strangers_test.cpp',
    'tls_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  suite: 'threads',
  timeout: 300,
)
