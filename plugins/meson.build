subdir('nixl')
