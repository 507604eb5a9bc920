sources = files(
  'message.cpp',
  'node.cpp',
  'session.cpp',
  'worker.cpp',
)
