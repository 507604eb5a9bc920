sources = files(
  'contact.cpp',
  'datapath.cpp',
  'handshake.cpp',
  'lane.cpp',
  'port.cpp',
  'socket_state.cpp',
  'rail.cpp',
)
