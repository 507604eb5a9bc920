libraries += dependency('libibumad', include_type: 'system')

sources = files(
  'api.cpp',
  'cache.cpp',
  'directory.cpp',
  'fetcher.cpp',
  'mad.cpp',
  'one_shot.cpp',
  'port_cache.cpp',
  'record.cpp',
  'report.cpp',
  'sharing.cpp',
  'table.cpp',
  'umad.cpp',
  'updater.cpp',
)
