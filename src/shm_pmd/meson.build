sources = files(
  'address.cpp',
  'channel.cpp',
  'copies.cpp',
  'datapath.cpp',
  'gate.cpp',
  'handshake.cpp',
  'lane.cpp',
  'payload_writer.cpp',
  'port.cpp',
  'rail.cpp',
)
