#include "efa_pmd/tunnel.hpp"

#include <sys/socket.h>

#include "base/errors.hpp"

namespace railyard::efa {

Tunnel::~Tunnel() {
  if (socket_) {
    // Closing with input unread would show as a reset, which means a cut and not an end.
    ::shutdown(socket_.get(), SHUT_RDWR);
    while (forward() > 0) {
    }
    channel_->send(MessageType::end);
  }
}

void Tunnel::dial(ControlChannels& channels, const ManagerAddress& peer,
                  Function<void(Result<Fd>)> on_open) {
  on_open_ = std::move(on_open);
  channel_ = channels.begin({.manager = peer}, *this);
}

Result<Fd> Tunnel::accept(ControlChannel::Ref channel) {
  channel_ = std::move(channel);
  channel_->report_to(*this);
  return open_sockets();
}

Result<Fd> Tunnel::open_sockets() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return system_error("create a socket for discovery over EFA");
  }
  socket_.reset(ends[0]);
  watch_ = loop_.watch(ends[0], EPOLLIN, [this](std::uint32_t events) { on_ready(events); });
  channel_->disable_timeout();
  return Fd(ends[1]);
}

void Tunnel::on_idle() {
  if (!on_open_) {
    watch_.change(EPOLLIN);
    return;
  }
  auto socket = open_sockets();
  if (!socket) {
    on_end(socket.error());
    return;
  }
  channel_->send(MessageType::stream);
  std::exchange(on_open_, {})(std::move(socket));
}

void Tunnel::on_ready(std::uint32_t events) {
  if (events != EPOLLIN || (channel_->idle() && forward() == 0)) {
    finish();
  } else if (!channel_->idle()) {
    watch_.change(0);  // The socket's buffer pushes back meanwhile.
  }
}

ssize_t Tunnel::forward() {
  std::array<std::byte, max_message_size - sizeof(MessageType)> room;
  const ssize_t count = ::recv(socket_.get(), room.data(), room.size(), 0);
  if (count > 0) {
    channel_->send(MessageType::bytes, std::span(room).first(static_cast<std::size_t>(count)));
  }
  return count;
}

void Tunnel::on_message(MessageType type, Decoder fields) {
  const Bytes bytes = fields.rest();
  // The socket fills only if the peer sends far more than discovery has any use for.
  if (type == MessageType::end ||
      (type == MessageType::bytes &&
       ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes))) {
    finish();
  }
}

void Tunnel::on_end(const Error& reason) {
  // The end of the socket would say that the peer has gone. If this device has, it falls silent.
  if (!on_open_ && reason.code() == Errc::no_device) {
    return;
  }
  const auto on_open = std::move(on_open_);
  finish();
  if (on_open) {
    on_open(reason);
  }
}

void Tunnel::finish() { std::exchange(on_over_, {})(*this); }

}  // namespace railyard::efa
