sources = files(
  'queue_core.cpp',
  'threads.cpp',
  'wait.cpp',
  'worker_core.cpp',
)
