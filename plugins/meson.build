subdir('libfabric')
subdir('nixl')
