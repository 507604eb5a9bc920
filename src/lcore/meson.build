sources += files('cpu_set.cpp', 'eal.cpp', 'thread.cpp')
