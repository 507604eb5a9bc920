#include "discovery/listener.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/descriptors.hpp"

namespace railyard {

std::size_t most_waiting_connections() {
  return std::clamp<std::size_t>(descriptor_limit() / 2, 1, 16384);
}

DiscoveryListener::DiscoveryListener(EventLoop& loop, Fd socket, Duration timeout,
                                     OnConnection on_connection)
    : loop_(loop),
      timeout_(timeout),
      on_connection_(std::move(on_connection)),
      incoming_(loop, timeout_, most_waiting_connections(),
                [this](Incoming& dropped, bool) { dispatch(dropped, true); }),
      listener_(loop, std::move(socket), [this](Fd accepted) {
        std::string origin = SocketAddress::remote_of(accepted).to_string();
        receive(std::move(accepted), std::move(origin));
      }) {}

void DiscoveryListener::receive(Fd socket, std::string origin) {
  incoming_.set_capacity(most_waiting_connections());  // The application may change its limit.
  const std::uint64_t id = ++last_id_;
  Incoming& incoming = incoming_.add(id, {std::move(socket), std::move(origin)});
  // The watch is edge-triggered, since a socket with part of a magic stays readable.
  incoming.watch = loop_.watch(incoming.socket.get(), EPOLLIN | EPOLLRDHUP | EPOLLET,
                               [this, id, &incoming](std::uint32_t events) {
                                 if (dispatch(incoming, events != EPOLLIN)) {
                                   incoming_.erase(id);
                                 }
                               });
}

bool DiscoveryListener::dispatch(Incoming& incoming, bool last_chance) {
  std::array<char, magic_size> magic{};
  const bool whole =
      ::recv(incoming.socket.get(), magic.data(), magic.size(), MSG_PEEK) == std::ssize(magic);
  if (whole || last_chance) {
    incoming.watch.reset();
    on_connection_({magic.data(), whole ? magic_size : 0}, std::move(incoming.socket),
                   incoming.origin);
  }
  return whole || last_chance;
}

}  // namespace railyard
