sources = files(
  'background.cpp',
  'channel.cpp',
  'dialler.cpp',
  'event_loop.cpp',
  'inbox.cpp',
  'link_watch.cpp',
  'listener.cpp',
  'tls.cpp',
)
