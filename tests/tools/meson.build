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
