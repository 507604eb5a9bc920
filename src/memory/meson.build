sources = files(
  'blocks.cpp',
  'key.cpp',
  'key_table.cpp',
  'region.cpp',
  'revoker.cpp',
)
