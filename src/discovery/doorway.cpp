#include "discovery/doorway.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/descriptors.hpp"
#include "discovery/handshake.hpp"

namespace railyard {

std::size_t most_waiting_connections() {
  return std::clamp<std::size_t>(descriptor_limit() / 2, 1, 16384);
}

Doorway::Doorway(EventLoop& loop, Fd socket, Duration patience, OnVisitor on_visitor)
    : loop_(loop),
      patience_(patience),
      on_visitor_(std::move(on_visitor)),
      listener_(loop, std::move(socket), [this](Fd accepted) {
        std::string origin = SocketAddress::remote_of(accepted).to_string();
        receive(std::move(accepted), std::move(origin));
      }) {}

void Doorway::receive(Fd socket, std::string origin) {
  if (visitors_.size() >= most_waiting_connections()) {
    look(visitors_.begin()->first, EPOLLHUP);
  }
  const std::uint64_t id = ++last_id_;
  Visitor& visitor = visitors_[id];
  visitor.socket = std::move(socket);
  visitor.origin = std::move(origin);
  // Edge-triggered, since a magic that is only part there stays readable.
  visitor.watch = loop_.watch(visitor.socket.get(), EPOLLIN | EPOLLRDHUP | EPOLLET,
                              [this, id](std::uint32_t events) { look(id, events); });
  visitor.timer = loop_.after(patience_, [this, id] { look(id, EPOLLHUP); });
}

void Doorway::look(std::uint64_t id, std::uint32_t events) {
  std::array<char, magic_size + sizeof(ResumeRequest)> opening{};
  const ssize_t count =
      ::recv(visitors_.at(id).socket.get(), opening.data(), opening.size(), MSG_PEEK);
  const std::string_view magic(opening.data(), magic_size);
  if (count >= (magic == resume_magic ? std::ssize(opening) : std::ssize(magic))) {
    pass_on(id, magic);
  } else if (events != EPOLLIN) {
    pass_on(id, {});
  }
}

void Doorway::pass_on(std::uint64_t id, std::string_view magic) {
  Visitor& visitor = visitors_.at(id);
  visitor.watch.reset();
  Fd socket = std::move(visitor.socket);
  const std::string origin = std::move(visitor.origin);
  visitors_.erase(id);
  on_visitor_(magic, std::move(socket), origin);
}

}  // namespace railyard
