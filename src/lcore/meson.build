sources = files(
  'cpu_set.cpp',
  'eal.cpp',
  'lcore.cpp',
  'mailbox.cpp',
  'poll_loop.cpp',
  'thread.cpp',
  'timers.cpp',
)
