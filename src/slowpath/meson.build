sources = files(
  'background.cpp',
  'channel.cpp',
  'event_loop.cpp',
  'inbox.cpp',
  'link_watch.cpp',
  'listener.cpp',
)
