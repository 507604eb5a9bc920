sources = files('numa_memory.cpp', 'pool.cpp', 'ring.cpp', 'shared_ring.cpp')
