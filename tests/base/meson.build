test(
  'base',
  executable('base_test', 'units_test.cpp', dependencies: test_dep, build_by_default: false),
)
