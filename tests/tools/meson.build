test(
  'tally',
  python,
  args: [harness, 'tally_test'],
  env: {
    'PROGRAMS': meson.project_source_root() / 'tools/lib',
    'PYTHONPATH': meson.current_source_dir(),
  },
  protocol: 'tap',
)
test(
  'layers',
  python,
  args: [harness, 'layers_test'],
  env: {'PROGRAMS': meson.current_build_dir(), 'PYTHONPATH': meson.current_source_dir()},
  protocol: 'tap',
)
test(
  'placement',
  python,
  args: [harness, 'placement_test'],
  env: {
    'PROGRAMS': meson.current_build_dir(),
    'PYTHONPATH': [meson.current_source_dir(), meson.project_source_root() / 'tools/lib'],
  },
  protocol: 'tap',
)
test(
  'stall',
  python,
  args: [harness, 'stall_test'],
  env: {'PROGRAMS': meson.project_source_root() / 'tools', 'PYTHONPATH': meson.current_source_dir()},
  protocol: 'tap',
  suite: 'full',
  timeout: 300,
)
