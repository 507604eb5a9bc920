sources = files(
  'completion_queue.cpp',
  'lease.cpp',
  'message.cpp',
  'node.cpp',
  'session.cpp',
  'tags.cpp',
  'worker.cpp',
)
