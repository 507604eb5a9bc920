sources = files(
  'connection_manager.cpp',
  'connector.cpp',
  'hotplug.cpp',
  'path_check.cpp',
  'peer_paths.cpp',
  'peer_state.cpp',
  'rail_manager.cpp',
  'rail_set.cpp',
  'session_record.cpp',
)
