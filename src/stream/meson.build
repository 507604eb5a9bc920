sources = files(
  'congestion.cpp',
  'faulty_lane.cpp',
  'lane_ending.cpp',
  'lane_monitor.cpp',
  'lane_set.cpp',
  'lane_state.cpp',
  'lane_stats.cpp',
  'reorder.cpp',
  'stream.cpp',
  'transmitter.cpp',
  'tx_ring.cpp',
)

# All that a session is made of, for the simulator's mutant.
session_sources = sources
