sources += files('event_loop.cpp', 'inbox.cpp', 'listener.cpp')
