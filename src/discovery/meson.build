sources = files(
  'cluster_key.cpp',
  'discovery.cpp',
  'handshake.cpp',
  'listener.cpp',
  'node_info.cpp',
  'own_address.cpp',
  'peer.cpp',
  'peer_table.cpp',
  'small_nid.cpp',
  'ticket.cpp',
)
extra = [declare_dependency(compile_args: '-DRAILYARD_RELEASE="@0@"'.format(meson.project_version()))]
