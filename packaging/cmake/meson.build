cmake_folder = get_option('libdir') / 'cmake/railyard'
import('cmake').configure_package_config_file(
  name: 'railyard',
  input: 'railyardConfig.cmake.in',
  configuration: {
    'library': '${PACKAGE_PREFIX_DIR}' / get_option('libdir') / 'librailyard.so',
    'headers': '${PACKAGE_PREFIX_DIR}' / get_option('includedir'),
  },
  install_dir: cmake_folder,
)
# The module's own version file could be made only where CMake is installed.
configure_file(
  input: 'railyardConfigVersion.cmake.in',
  output: '@BASENAME@',
  configuration: {'version': meson.project_version()},
  install_dir: cmake_folder,
)
