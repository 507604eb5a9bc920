foreach subject : ['install', 'debian', 'subproject']
  test(
    'package-' + subject,
    python,
    args: [harness, subject + '_test'],
    env: {
      'PROGRAMS': meson.project_build_root() / 'apps',
      'PYTHONPATH': meson.current_source_dir(),
      'WERROR': get_option('werror').to_string(),
    },
    depends: [public_library, programs, man_pages, is_disabler(fabric_provider) ? [] : fabric_provider],
    suite: 'package',
    protocol: 'tap',
    timeout: 2400,
  )
endforeach

test(
  'exports',
  python,
  args: [harness, 'exports_test'],
  env: {
    'LIBRARY': public_library.full_path(),
    'PROGRAMS': meson.project_build_root() / 'apps',
    'PYTHONPATH': meson.current_source_dir(),
  },
  depends: public_library,
  suite: 'optimised',
  protocol: 'tap',
  timeout: 300,
)
