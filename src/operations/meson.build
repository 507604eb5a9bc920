sources = files(
  'op.cpp',
  'operations.cpp',
  'segments.cpp',
)
session_sources += sources
