sources = files(
  'datapath.cpp',
  'host.cpp',
  'session_core.cpp',
)
session_sources += sources
