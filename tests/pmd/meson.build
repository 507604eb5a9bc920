# Linked whole, since nothing refers to a test by name.
conformance_dep = declare_dependency(
  link_whole: static_library(
    'conformance',
    files('bulk_test.cpp', 'frames_test.cpp', 'lifetime_test.cpp', 'rig.cpp'),
    dependencies: test_dep,
    build_by_default: false,
  ),
  dependencies: test_dep,
)

test('pmd', executable('pmd_test', 'offer_test.cpp', dependencies: test_dep, build_by_default: false))
