sources = files(
  'address.cpp',
  'carrier.cpp',
  'channel.cpp',
  'copies.cpp',
  'datapath.cpp',
  'gate.cpp',
  'lane.cpp',
  'payload_writer.cpp',
  'port.cpp',
  'rail.cpp',
)
