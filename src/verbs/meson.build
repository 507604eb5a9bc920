sources = files('cm.cpp', 'device.cpp', 'fork_safety.cpp', 'loopback.cpp', 'memory.cpp')
