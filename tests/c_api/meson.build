test(
  'c_api',
  executable(
    'c_api_test',
    'conventions_test.cpp',
    'operations_test.cpp',
    include_directories: '..',
    cpp_args: test_optimisation,
    # Linked as an application would be.
    dependencies: [railyard_dep, gtest, gmock, threads],
    build_by_default: false,
  ),
  suite: 'threads',
  timeout: 300,
)

foreach driver, net : {'shm': 'shm', 'tcp': 'tcp0(lo)'}
  test(
    'hello_c_' + driver,
    find_program('sh'),
    args: ['-c', 'test "$("$0" --no-auth --net "$1")" = "hello, world (over $2)"', hello_c, net, driver],
  )
endforeach
