sources = files(
  'wait.cpp',
  'worker_core.cpp',
)
