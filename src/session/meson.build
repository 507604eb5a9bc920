sources = files(
  'datapath.cpp',
  'host.cpp',
  'session_core.cpp',
  'user_timers.cpp',
)
session_sources += sources
