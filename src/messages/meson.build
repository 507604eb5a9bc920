sources = files(
  'dispatcher.cpp',
  'landings.cpp',
  'nacks.cpp',
  'offers.cpp',
  'open_calls.cpp',
  'receiver.cpp',
  'receives.cpp',
  'sender.cpp',
  'tag_inbox.cpp',
  'tag_matcher.cpp',
  'tag_outbox.cpp',
)
session_sources += sources
