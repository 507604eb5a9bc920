sources = files(
  'connect.cpp',
  'peer_paths.cpp',
  'rail_keeper.cpp',
  'rail_set.cpp',
  'switchboard.cpp',
  'upkeep.cpp',
)
