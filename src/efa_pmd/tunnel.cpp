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
    dialogue_->send(Word::end);
  }
}

void Tunnel::dial(Dialogues& dialogues, const Station& peer, Function<void(Result<Fd>)> on_open) {
  on_open_ = std::move(on_open);
  dialogue_ = dialogues.begin({.manager = peer}, *this);
}

Result<Fd> Tunnel::accept(Dialogue::Ref dialogue) {
  dialogue_ = std::move(dialogue);
  dialogue_->report_to(*this);
  return open_sockets();
}

Result<Fd> Tunnel::open_sockets() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return system_error("create a socket for discovery over EFA");
  }
  socket_.reset(ends[0]);
  watch_ = loop_.watch(ends[0], EPOLLIN, [this](std::uint32_t events) { on_ready(events); });
  dialogue_->endure();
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
  dialogue_->send(Word::stream);
  std::exchange(on_open_, {})(std::move(socket));
}

void Tunnel::on_ready(std::uint32_t events) {
  if (events != EPOLLIN || (dialogue_->idle() && forward() == 0)) {
    finish();
  } else if (!dialogue_->idle()) {
    watch_.change(0);  // The socket's buffer pushes back meanwhile.
  }
}

ssize_t Tunnel::forward() {
  std::array<std::byte, longest_message - sizeof(Word)> room;
  const ssize_t count = ::recv(socket_.get(), room.data(), room.size(), 0);
  if (count > 0) {
    dialogue_->send(Word::bytes, std::span(room).first(static_cast<std::size_t>(count)));
  }
  return count;
}

void Tunnel::on_message(Word word, Decoder fields) {
  const Bytes bytes = fields.rest();
  // The socket fills only if the peer sends far more than discovery has any use for.
  if (word == Word::end || (word == Word::bytes && ::send(socket_.get(), bytes.data(), bytes.size(),
                                                          MSG_NOSIGNAL) != std::ssize(bytes))) {
    finish();
  }
}

void Tunnel::on_end(const Error& reason) {
  const auto on_open = std::move(on_open_);
  finish();
  if (on_open) {
    on_open(reason);
  }
}

void Tunnel::finish() { std::exchange(on_over_, {})(*this); }

}  // namespace railyard::efa
