test(
  'rails',
  executable(
    'rails_test',
    'gpu_nics_test.cpp',
    'machine_xml_test.cpp',
    'selection_test.cpp',
    'topology_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  env: {
    'RC_PARAMS': 'seed=1',
    'REAL_TOPOLOGIES': meson.project_source_root() / '../shared/topologies',
  },
  suite: 'threads',
  timeout: 300,
)

two_numa_nodes = ['-smp 2,sockets=2']
foreach node : [0, 1]
  bus = 64 + 64 * node
  two_numa_nodes += [
    f'-object memory-backend-ram,id=memory@node@,size=1G',
    f'-numa node,nodeid=@node@,cpus=@node@,memdev=memory@node@',
    f'-device pxb-pcie,id=host@node@,bus=pcie.0,bus_nr=@bus@,numa_node=@node@',
    f'-device pcie-root-port,id=port@node@,bus=host@node@,chassis=@bus@',
    f'-netdev hubport,id=hub@node@,hubid=0',
    f'-device virtio-net-pci,bus=port@node@,netdev=hub@node@,romfile=',
  ]
endforeach
two_numa_nodes += '-numa dist,src=0,dst=1,val=33'

test(
  'topology_guest',
  in_guest,
  args: executable(
    'topology_guest_test',
    'topology_guest_test.cpp',
    dependencies: test_dep,
    build_by_default: false,
  ),
  env: guest_limits + {
    'VM_RAILS': '0',
    'VM_APPEND': 'numa_guest',
    'VM_QEMU': ' '.join(two_numa_nodes),
  },
  suite: 'full',
  timeout: 2000,
)
