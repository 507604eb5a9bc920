sources = files(
  'completion_queue.cpp',
  'message.cpp',
  'node.cpp',
  'session.cpp',
  'worker.cpp',
)
