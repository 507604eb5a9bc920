sources = files(
  'config.cpp',
  'config_file.cpp',
  'settings.cpp',
)
