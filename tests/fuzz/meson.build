fuzz_targets = static_library(
  'fuzz_targets',
  'connections.cpp',
  'files.cpp',
  'frames.cpp',
  'infiniband.cpp',
  'names.cpp',
  'offers.cpp',
  'packets.cpp',
  'sealed.cpp',
  'target.cpp',
  dependencies: test_dep,
  build_by_default: false,
)

test(
  'fuzz',
  executable(
    'fuzz_test',
    'targets_test.cpp',
    link_with: fuzz_targets,
    dependencies: test_dep,
    build_by_default: false,
  ),
  env: {'RC_PARAMS': 'seed=1 max_success=1000'},
  timeout: 300,
)

# Only Clang can link it: tools/fuzz. libFuzzer's `main` must come before GoogleTest's.
executable(
  'fuzzer',
  'libfuzzer.cpp',
  link_with: fuzz_targets,
  link_args: '-fsanitize=fuzzer',
  dependencies: test_dep,
  build_by_default: false,
)
