sources = files(
  'background.cpp',
  'channel.cpp',
  'event_loop.cpp',
  'inbox.cpp',
  'listener.cpp',
)
