py = import('python').find_installation(pure: false)
python_dep = py.dependency(required: false)
if not python_dep.found()
  error('Python.h is missing. On Debian, run: apt-get install python3-dev')
endif

# Meson's own way to nanobind would download it.
nanobind_root = run_command(py, '-c', 'import nanobind; print(nanobind.__path__[0])', check: true).stdout().strip()
nanobind_headers = declare_dependency(
  compile_args: [
    '-isystem' + nanobind_root / 'include',
    '-isystem' + nanobind_root / 'ext/robin_map/include',
    '-fno-strict-aliasing',
  ],
  dependencies: python_dep.as_system(),
)
nanobind = static_library(
  'nanobind',
  nanobind_root / 'src/nb_combined.cpp',
  cpp_args: '-w',
  dependencies: nanobind_headers,
  gnu_symbol_visibility: 'inlineshidden',
  override_options: ['optimization=2'],
)

# One translation unit, since nanobind's headers take longer to compile than any of these files.
module_exports = meson.current_source_dir() / 'src/exports.map'
py.extension_module(
  '_core',
  'src/buffer.cpp',
  'src/errors.cpp',
  'src/gil.cpp',
  'src/handlers.cpp',
  'src/memory.cpp',
  'src/module.cpp',
  'src/node.cpp',
  'src/operation.cpp',
  'src/session.cpp',
  'src/tags.cpp',
  cpp_args: '-DRAILYARD_VERSION="@0@"'.format(meson.project_version()),
  # The library is linked in, so that the wheel needs no installed one. Only its API is in reach.
  include_directories: public_headers,
  link_with: [core, nanobind],
  dependencies: [nanobind_headers, threads],
  link_args: '-Wl,--version-script=' + module_exports,
  link_depends: module_exports,
  gnu_symbol_visibility: 'inlineshidden',
  override_options: ['optimization=2'],
  subdir: 'railyard',
  install: true,
)

py.install_sources(
  'railyard/__init__.py',
  'railyard/_arguments.py',
  'railyard/_core.pyi',
  'railyard/_errors.py',
  'railyard/_handlers.py',
  'railyard/_memory.py',
  'railyard/_node.py',
  'railyard/_operation.py',
  'railyard/_process.py',
  'railyard/_queue.py',
  'railyard/_session.py',
  'railyard/_settings.py',
  'railyard/py.typed',
  subdir: 'railyard',
)
