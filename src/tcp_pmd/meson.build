sources = files(
  'carrier.cpp',
  'contact.cpp',
  'datapath.cpp',
  'lane.cpp',
  'lane_count.cpp',
  'port.cpp',
  'sealed_stream.cpp',
  'shared_subnet.cpp',
  'socket_state.cpp',
  'rail.cpp',
)
