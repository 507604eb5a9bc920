# For tools/soak. Linked as an application would be.
soak_node = executable(
  'soak_node',
  'conversation.cpp',
  'main.cpp',
  'protocol.cpp',
  'serve.cpp',
  include_directories: include_directories('..'),
  dependencies: [railyard_dep, json, threads],
  build_by_default: false,
)

test(
  'soak',
  python,
  args: ['-B', files('../../tools/soak'), '--minutes=0', '--seed=1', '--node', soak_node],
  priority: 1,
  timeout: 600,
)
