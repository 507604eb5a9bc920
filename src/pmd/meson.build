sources = files('handshake.cpp', 'offer.cpp', 'rail.cpp', 'socket_acceptor.cpp')
