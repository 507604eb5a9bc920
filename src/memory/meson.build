sources = files(
  'blocks.cpp',
  'key.cpp',
  'key_table.cpp',
  'region.cpp',
  'registry.cpp',
  'revoker.cpp',
)
