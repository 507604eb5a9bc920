# All that is installed beside the library and the programs. Nothing goes into /etc.

install_subdir('../include/railyard', install_dir: get_option('includedir'))

# Laid out as in the checkout, so that the links between them hold.
manual_folder = get_option('datadir') / 'doc/railyard'
install_data('../README.md', '../CHANGELOG.md', install_dir: manual_folder)
foreach rig : ['tests/sim', 'tests/rigs/vnic', 'tests/rigs/cuda']
  install_data('..' / rig / 'README.md', install_dir: manual_folder / rig)
endforeach
install_subdir('../docs', install_dir: manual_folder)
install_subdir('../examples', install_dir: manual_folder, exclude_files: 'meson.build')

import('pkgconfig').generate(
  name: 'railyard',
  description: 'A polled-mode, user-space RDMA dataplane',
  # Given the target itself, Meson would make users install the headers of all that it links.
  libraries: ['-L${libdir}', '-lrailyard'],
)

subdir('cmake')
subdir('man')
subdir('service')
