sources = files(
  'cpu_set.cpp',
  'eal.cpp',
  'lcore.cpp',
  'load.cpp',
  'mailbox.cpp',
  'poll_loop.cpp',
  'telemetry_socket.cpp',
  'thread.cpp',
  'timers.cpp',
)
