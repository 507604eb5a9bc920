sources = files('cm.cpp', 'device.cpp', 'memory.cpp')
