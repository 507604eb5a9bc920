sources += files('cpu.cpp', 'errors.cpp', 'log.cpp', 'mapping.cpp', 'net_spec.cpp', 'nid.cpp', 'socket.cpp', 'text.cpp', 'units.cpp')
