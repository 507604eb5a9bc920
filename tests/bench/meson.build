# For tools/instructions. Linked as an application would be.
executable(
  'one_message',
  'one_message.cpp',
  dependencies: [railyard_dep, threads],
  build_by_default: false,
)
