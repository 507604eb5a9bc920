sources = files(
  'completion_queue.cpp',
  'message.cpp',
  'node.cpp',
  'session.cpp',
  'tags.cpp',
  'worker.cpp',
)
