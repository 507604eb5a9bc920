sources = files(
  'device_transfers.cpp',
  'device_writes.cpp',
  'exports.cpp',
  'gpu_lanes.cpp',
  'grants.cpp',
  'initiator.cpp',
  'read_ahead.cpp',
  'shared_range.cpp',
  'target.cpp',
)
session_sources += sources
