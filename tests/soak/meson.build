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
  suite: 'full',
  priority: 1,
  timeout: 600,
)

random_api = executable(
  'random_api',
  'protocol.cpp',
  'random/caller.cpp',
  'random/contents.cpp',
  'random/main.cpp',
  'random/messages.cpp',
  'random/round.cpp',
  'random/slot.cpp',
  include_directories: include_directories('..'),
  dependencies: [railyard_dep, threads],
  build_by_default: false,
)

test('random-api', random_api, args: ['1', '9'], priority: 1, timeout: 300)
