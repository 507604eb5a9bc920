sources = files(
  'blocks.cpp',
  'device.cpp',
  'key.cpp',
  'key_table.cpp',
  'loan.cpp',
  'mapping_cache.cpp',
  'pins.cpp',
  'protection.cpp',
  'providers.cpp',
  'region.cpp',
  'registry.cpp',
  'revoker.cpp',
)
