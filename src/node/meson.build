sources = files(
  'node_core.cpp',
  'running_config.cpp',
  'slow_path.cpp',
  'slow_path_proxy.cpp',
)
