# This much needs no NIXL, and is what the tests use.
nixl_engine = static_library(
  'nixl_engine',
  'engine.cpp',
  'memory_table.cpp',
  'peer.cpp',
  'release.cpp',
  'transfer.cpp',
  include_directories: public_headers,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
  build_by_default: false,
)

if get_option('nixl') == ''
  subdir_done()
endif

fs = import('fs')
nixl_source = meson.project_source_root() / fs.expanduser(get_option('nixl'))
if not fs.is_file(nixl_source / 'src/api/cpp/backend/backend_plugin.h')
  error('-Dnixl must name a checkout of the release of NIXL that you use, but', nixl_source, 'is none')
endif
# Its first `version` is that of `project`.
nixl_release = fs.read(nixl_source / 'meson.build').split(' version: \'')[1].split('\'')[0]
message('Building the back end for NIXL', nixl_release)

nixl_arguments = [
  '-DRAILYARD_VERSION="@0@"'.format(meson.project_version()),
  '-DRAILYARD_NIXL_RELEASE="@0@"'.format(nixl_release),
]
foreach folder : ['api/cpp', 'core/telemetry', 'utils']
  nixl_arguments += '-isystem' + nixl_source / 'src' / folder
endforeach

nixl_exports = meson.current_source_dir() / 'exports.map'
shared_library(
  'plugin_RAILYARD',
  'backend.cpp',
  cpp_args: nixl_arguments,
  # The library is linked in, so that the file works wherever it is copied. Only its API is in reach.
  include_directories: [public_headers, include_directories('include')],
  link_with: [nixl_engine, core],
  dependencies: threads,
  link_args: '-Wl,--version-script=' + nixl_exports,
  link_depends: nixl_exports,
  gnu_symbol_visibility: 'inlineshidden',
)
