sources = files('cm.cpp', 'device.cpp', 'loopback.cpp', 'memory.cpp')
