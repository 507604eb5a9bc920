sources = files(
  'acceptor.cpp',
  'arp.cpp',
  'connector.cpp',
  'ethdev.cpp',
  'lane.cpp',
  'nic.cpp',
  'packet.cpp',
  'port.cpp',
  'queue.cpp',
  'rail.cpp',
  'reassembly.cpp',
  'settings.cpp',
)
