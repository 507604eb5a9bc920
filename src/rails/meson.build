sources = files(
  'gpu_nics.cpp',
  'machine.cpp',
  'machine_xml.cpp',
  'health.cpp',
  'plan.cpp',
  'selection.cpp',
  'this_machine.cpp',
  'topology.cpp',
)
