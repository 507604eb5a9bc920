#include "slowpath/channel.hpp"

#include <sys/socket.h>

#include <array>

#include "base/errors.hpp"
#include "base/socket.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

// Reading stops at this backlog, so a peer that asks without listening cannot use up memory.
constexpr std::size_t largest_backlog = 256 * kib;
constexpr std::size_t read_size = 16 * kib;

void drop_front(Buffer& buffer, std::size_t size) {
  if (size == 0) {
    return;
  }
  // The rest moves to a new buffer, so that an idle channel holds no memory.
  buffer = Buffer(buffer.begin() + static_cast<std::ptrdiff_t>(size), buffer.end());
}

}  // namespace

Channel::Channel(EventLoop& loop, Fd socket, std::size_t longest_message, Callbacks callbacks)
    : loop_(loop),
      opened_at_(loop.now()),
      socket_(std::move(socket)),
      longest_message_(longest_message),
      callbacks_(std::move(callbacks)),
      watch_(
          loop.watch(socket_.get(), EPOLLIN, [this](std::uint32_t events) { on_ready(events); })) {}

void Channel::send(Bytes message) {
  if (!socket_) {
    return;
  }
  const Buffer framed = Encoder().put_bytes(message).take();
  if (!tls_) {
    output_.insert(output_.end(), framed.begin(), framed.end());
  } else if (tls_->established()) {
    tls_->send(framed, output_);
  }
  flush();
}

void Channel::start_tls(Tls::Role role, std::vector<Digest> keys,
                        Function<void(const Digest&)> on_secured) {
  tls_ = std::make_unique<Tls>(role, std::move(keys));
  on_secured_ = std::move(on_secured);
  if (role == Tls::Role::client) {
    await_turn();
  }
}

void Channel::close() {
  if (!socket_) {
    return;
  }
  if (!output_.empty()) {
    ::send(socket_.get(), output_.data(), output_.size(), MSG_NOSIGNAL);
  }
  // Closing with input unread would send a reset instead.
  ::shutdown(socket_.get(), SHUT_WR);
  std::array<std::byte, read_size> unread;
  for (std::size_t dropped = 0;
       dropped < largest_backlog && ::recv(socket_.get(), unread.data(), unread.size(), 0) > 0;
       dropped += read_size) {
  }
  turn_.reset();
  watch_.reset();
  socket_.reset();
}

void Channel::abort() {
  if (socket_) {
    reset_on_close(socket_);
    turn_.reset();
    watch_.reset();
    socket_.reset();
  }
}

void Channel::on_ready(std::uint32_t events) {
  if (tls_ && !tls_->established()) {
    await_turn();
  } else {
    transfer(events);
  }
}

/// The steps of a handshake are costly. Those of the oldest channel go first, so that in a storm
/// few handshakes are half done, and hold memory, at a time.
void Channel::await_turn() {
  watch_.change(EPOLLONESHOT);
  turn_ = loop_.defer(opened_at_, [this] {
    update_watch();
    transfer(EPOLLIN);
  });
}

void Channel::transfer(std::uint32_t events) {
  // Reading comes first, since a refusal often arrives just before the peer closes.
  if ((events & (EPOLLIN | EPOLLERR | EPOLLHUP)) != 0) {
    read();
  }
  if (socket_ && send_error_ != 0) {
    end_for_error(send_error_);
  } else if (socket_ && awaiting_room_) {
    write();
  }
}

void Channel::read() {
  std::array<std::byte, read_size> room;
  const ssize_t count = ::recv(socket_.get(), room.data(), room.size(), 0);
  if (count > 0 || (count < 0 && errno == EAGAIN)) {
    take(Bytes(room).first(static_cast<std::size_t>(std::max<ssize_t>(count, 0))));
  } else if (count < 0 || send_error_ != 0) {
    end_for_error(count < 0 ? errno : send_error_);
  } else {
    end({Errc::unreachable, "the connection was closed"});
  }
}

void Channel::take(Bytes bytes) {
  Status received;
  if (tls_) {
    received = tls_->receive(bytes, input_, output_);
  } else {
    input_.insert(input_.end(), bytes.begin(), bytes.end());
  }
  corked_ = true;
  if (secure() && on_secured_) {
    std::exchange(on_secured_, {})(tls_->secret());
  }
  deliver();
  corked_ = false;
  flush();
  if (socket_ && !received) {
    socket_error_ = secure() ? EBADMSG : 0;
    end(received.error());
  }
}

void Channel::deliver() {
  const bool in_the_clear = !tls_;
  Bytes rest = input_;
  while (socket_ && !rest.empty()) {
    // What came in the clear behind the message that started TLS must not pass for its content.
    if ((in_the_clear && tls_) || Decoder(rest).get<std::uint32_t>() > longest_message_) {
      end({Errc::protocol, "it does not speak Railyard's protocol"});
      return;
    }
    Decoder decoder(rest);
    const Bytes message = decoder.get_bytes();
    if (!decoder.ok()) {
      break;
    }
    rest = decoder.rest();
    callbacks_.on_message(message);
  }
  drop_front(input_, input_.size() - rest.size());
}

void Channel::flush() {
  if (!socket_ || corked_ || awaiting_room_ || output_.empty()) {
    return;
  }
  const ssize_t count = ::send(socket_.get(), output_.data(), output_.size(), MSG_NOSIGNAL);
  // The loop reports a failure, so that it never calls back into the sender.
  send_error_ = count < 0 && errno != EAGAIN && errno != EPIPE ? errno : 0;
  drop_front(output_, static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  if (!output_.empty()) {
    awaiting_room_ = true;
    update_watch();
  }
}

void Channel::write() {
  const ssize_t count = ::send(socket_.get(), output_.data(), output_.size(), MSG_NOSIGNAL);
  if (count < 0 && errno == EPIPE) {
    // The peer has closed. Reading finds that out, after its last messages.
    output_.clear();
  } else if (count < 0 && errno != EAGAIN) {
    end_for_error(errno);
    return;
  }
  drop_front(output_, static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  awaiting_room_ = !output_.empty();
  update_watch();
}

void Channel::update_watch() {
  watch_.change((output_.size() < largest_backlog ? EPOLLIN : 0U) |
                (awaiting_room_ ? EPOLLOUT : 0U));
}

void Channel::end_for_error(int number) {
  socket_error_ = number;
  end({Errc::unreachable, errno_text(number)});
}

void Channel::end(const Error& reason) {
  output_.clear();
  callbacks_.on_end(reason);  // It runs before the close, so that it can choose to abort.
  close();
}

}  // namespace railyard
