sources = files(
  'selection.cpp',
)
