sources = files(
  'dispatcher.cpp',
  'landings.cpp',
  'nacks.cpp',
  'offers.cpp',
  'open_calls.cpp',
  'receiver.cpp',
  'sender.cpp',
)
session_sources += sources
