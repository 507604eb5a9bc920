sources = files(
  'buffer_supply.cpp',
  'cm.cpp',
  'device.cpp',
  'fork_safety.cpp',
  'loopback.cpp',
  'memory.cpp',
  'waker.cpp',
)
