sources = files('eal_memory.cpp', 'pool.cpp', 'ring.cpp', 'shared_ring.cpp')
