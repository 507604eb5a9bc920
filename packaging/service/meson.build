# systemd and udev look in lib/ under /usr and /usr/local, whatever libdir is.
prefix = get_option('prefix')
data_folder = get_option('datadir') / 'railyard'
places = {
  'bindir': prefix / get_option('bindir'),
  'example': prefix / data_folder / 'railyard.yaml',
  'users': prefix / 'lib/sysusers.d/railyard.conf',
}

configure_file(
  input: 'railyardd.service.in',
  output: '@BASENAME@',
  configuration: places,
  install_dir: 'lib/systemd/system',
)
configure_file(
  input: 'prepare-service.sh.in',
  output: 'prepare-service',
  configuration: places,
  install_dir: get_option('libexecdir') / 'railyard',
  install_mode: 'rwxr-xr-x',
)
install_data('railyard.yaml', install_dir: data_folder)
install_data('sysusers.conf', rename: 'railyard.conf', install_dir: 'lib/sysusers.d')
install_data('udev.rules', rename: '90-railyard.rules', install_dir: 'lib/udev/rules.d')
