node_rig = static_library(
  'node_rig',
  'rig.cpp',
  cpp_args: '-O1',  # it fills and compares megabytes
  dependencies: test_dep,
  build_by_default: false,
)
server_process = executable(
  'server_process',
  'server_process.cpp',
  include_directories: '..',
  dependencies: core_dep,
  build_by_default: false,
)

node_test = executable(
  'node_test',
  'atomics_test.cpp',
  'bounds_test.cpp',
  'config_test.cpp',
  'discovery_test.cpp',
  'embedding_test.cpp',
  'endings_test.cpp',
  'faults_test.cpp',
  'handing_back_test.cpp',
  'keys_test.cpp',
  'lazy_lanes_test.cpp',
  'leases_test.cpp',
  'messages_test.cpp',
  'rails_test.cpp',
  'sessions_test.cpp',
  'tags_test.cpp',
  'transfers_test.cpp',
  dependencies: test_dep,
  link_with: node_rig,
  build_by_default: false,
)
foreach name, cases : {'node': '-On/*', 'node_shm': 'On/*/shm*', 'node_tcp': 'On/*-*/shm*'}
  test(
    name,
    node_test,
    args: '--gtest_filter=' + cases,
    depends: server_process,
    workdir: meson.project_source_root(),
    priority: 1,
    timeout: 600,
  )
endforeach

test(
  'node_monitoring',
  executable(
    'monitoring_test',
    'counters_test.cpp',
    'status_test.cpp',
    'telemetry_test.cpp',
    dependencies: test_dep,
    link_with: node_rig,
    build_by_default: false,
  ),
  timeout: 300,
)

node_programs = {}
foreach name, suite : {'own_eal': [], 'steady_state': [], 'threads': ['threads']}
  program = executable(
    name + '_test',
    name + '_test.cpp',
    dependencies: test_dep,
    link_with: node_rig,
    build_by_default: false,
  )
  node_programs += {name: program}
  test('node_' + name, program, suite: suite, timeout: 300)
endforeach

# A leak checker would count what the nodes hold when OpenSSL has gone.
test(
  'node_beside_openssl',
  executable('beside_openssl', 'beside_openssl.cpp', dependencies: test_dep, build_by_default: false),
  env: {'OPENSSL_CONF': meson.current_source_dir() / 'beside_openssl.cnf'},
  suite: 'optimised',
  timeout: 300,
)

test(
  'node_workers',
  executable(
    'workers_test',
    'backlog_test.cpp',
    'completion_queue_test.cpp',
    'coroutine_test.cpp',
    'detached_test.cpp',
    'waiting_test.cpp',
    dependencies: test_dep,
    link_with: node_rig,
    build_by_default: false,
  ),
  suite: 'threads',
  timeout: 300,
)

test(
  'node_ib',
  in_guest,
  args: [
    'env',
    'RAILYARD_TEST_CLIENT_NET=o2ib0(rxe0a)',
    'RAILYARD_TEST_SERVER_NET=o2ib0(rxe0b)',
    node_test,
    '--gtest_filter=On/*',
  ],
  env: guest_limits,
  depends: server_process,
  suite: 'full',
  priority: 2,
  timeout: 2000,
)
foreach driver, net : {'shm': 'shm', 'tcp': 'tcp0(lo)'}
  test(
    'hello_' + driver,
    find_program('sh'),
    args: ['-c', 'test "$("$0" --no-auth --net "$1")" = "hello, world (over $2)"', hello, net, driver],
  )
endforeach
