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
      listener_(loop, std::move(socket), [this](Fd accepted) {
        std::string origin = SocketAddress::remote_of(accepted).to_string();
        receive(std::move(accepted), std::move(origin));
      }) {}

void DiscoveryListener::receive(Fd socket, std::string origin) {
  if (incoming_.size() >= most_waiting_connections()) {
    peek(incoming_.begin()->first, EPOLLHUP);
  }
  const std::uint64_t id = ++last_id_;
  Incoming& incoming = incoming_[id];
  incoming.socket = std::move(socket);
  incoming.origin = std::move(origin);
  // The watch is edge-triggered, since a socket with part of a magic stays readable.
  incoming.watch = loop_.watch(incoming.socket.get(), EPOLLIN | EPOLLRDHUP | EPOLLET,
                               [this, id](std::uint32_t events) { peek(id, events); });
  incoming.timer = loop_.after(timeout_, [this, id] { peek(id, EPOLLHUP); });
}

void DiscoveryListener::peek(std::uint64_t id, std::uint32_t events) {
  std::array<char, magic_size> opening{};
  const ssize_t count =
      ::recv(incoming_.at(id).socket.get(), opening.data(), opening.size(), MSG_PEEK);
  const std::string_view magic(opening.data(), magic_size);
  if (count >= std::ssize(magic)) {
    dispatch(id, magic);
  } else if (events != EPOLLIN) {
    dispatch(id, {});
  }
}

void DiscoveryListener::dispatch(std::uint64_t id, std::string_view magic) {
  Incoming& incoming = incoming_.at(id);
  incoming.watch.reset();
  Fd socket = std::move(incoming.socket);
  const std::string origin = std::move(incoming.origin);
  incoming_.erase(id);
  on_connection_(magic, std::move(socket), origin);
}

}  // namespace railyard
