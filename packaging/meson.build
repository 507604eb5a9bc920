# All that is installed beside the library and the programs. Nothing goes into /etc.

install_subdir('../include/railyard', install_dir: get_option('includedir'))
install_subdir(
  '../docs',
  install_dir: get_option('datadir') / 'doc/railyard',
  strip_directory: true,
)

import('pkgconfig').generate(
  name: 'railyard',
  description: 'A polled-mode, user-space RDMA dataplane',
  # Given the target itself, Meson would make users install the headers of all that it links.
  libraries: ['-L${libdir}', '-lrailyard', expected],
)

subdir('cmake')
subdir('man')
subdir('service')
