sources = files(
  'codec.cpp',
  'cpu.cpp',
  'errors.cpp',
  'file.cpp',
  'guarded.cpp',
  'log.cpp',
  'mapping.cpp',
  'net_spec.cpp',
  'nid.cpp',
  'socket.cpp',
  'text.cpp',
  'units.cpp',
)
