sources = files(
  'contact.cpp',
  'datapath.cpp',
  'handshake.cpp',
  'lane.cpp',
  'port.cpp',
  'progress.cpp',
  'rail.cpp',
)
