sources = files(
  'endings.cpp',
  'faulty_lane.cpp',
  'frames.cpp',
  'gauge.cpp',
  'grants.cpp',
  'host.cpp',
  'inflow.cpp',
  'initiator.cpp',
  'lifecycle.cpp',
  'link.cpp',
  'lookout.cpp',
  'op.cpp',
  'path.cpp',
  'paths.cpp',
  'receiver.cpp',
  'reorder.cpp',
  'replay.cpp',
  'resend.cpp',
  'segments.cpp',
  'sender.cpp',
  'submit.cpp',
  'target.cpp',
)

# For the simulator's mutant.
session_sources = sources
