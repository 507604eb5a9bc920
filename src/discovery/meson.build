sources = files(
  'card.cpp',
  'cluster_key.cpp',
  'discovery.cpp',
  'doorway.cpp',
  'handshake.cpp',
  'peer.cpp',
  'peer_table.cpp',
  'small_nid.cpp',
  'ticket.cpp',
)
