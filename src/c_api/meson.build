sources = files(
  'boundary.cpp',
  'config.cpp',
  'events.cpp',
  'memory.cpp',
  'messages.cpp',
  'node.cpp',
  'options.cpp',
  'send.cpp',
  'tags.cpp',
  'worker.cpp',
)
