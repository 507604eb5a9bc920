sources = files(
  'cpu_set.cpp',
  'eal.cpp',
  'eal_arguments.cpp',
  'eal_plan.cpp',
  'lcore.cpp',
  'load.cpp',
  'mailbox.cpp',
  'muted_output.cpp',
  'poll_loop.cpp',
  'telemetry_socket.cpp',
  'thread.cpp',
  'timers.cpp',
)
