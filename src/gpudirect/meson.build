if is_disabler(cuda)
  sources = files('absent.cpp')
else
  sources = files('driver.cpp', 'preconditions.cpp', 'provider.cpp', 'streams.cpp')
  extra = [cuda]
endif
