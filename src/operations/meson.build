sources = files(
  'backlog.cpp',
  'op.cpp',
  'operations.cpp',
  'segments.cpp',
)
session_sources += sources
