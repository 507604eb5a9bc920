sources = files(
  'address.cpp',
  'buffers.cpp',
  'connect.cpp',
  'datapath.cpp',
  'devices.cpp',
  'lane.cpp',
  'link.cpp',
  'port.cpp',
  'queues.cpp',
  'rail.cpp',
  'settings.cpp',
  'wire.cpp',
)
