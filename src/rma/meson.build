sources = files(
  'atomic_target.cpp',
  'atomics.cpp',
  'device_transfers.cpp',
  'device_writes.cpp',
  'exports.cpp',
  'gpu_lanes.cpp',
  'grants.cpp',
  'initiator.cpp',
  'late_writes.cpp',
  'read_ahead.cpp',
  'shared_range.cpp',
  'slicer.cpp',
  'target.cpp',
)
session_sources += sources
