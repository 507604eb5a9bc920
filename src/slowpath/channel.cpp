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
    : socket_(std::move(socket)),
      longest_message_(longest_message),
      callbacks_(std::move(callbacks)),
      watch_(
          loop.watch(socket_.get(), EPOLLIN, [this](std::uint32_t events) { on_ready(events); })) {}

void Channel::send_preamble(Bytes bytes) {
  if (!socket_) {
    return;
  }
  if (!awaiting_room_) {
    const ssize_t count = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count == std::ssize(bytes)) {
      return;
    }
    // The loop reports a failure, so that it never calls back into the sender.
    send_error_ = count < 0 && errno != EAGAIN && errno != EPIPE ? errno : 0;
    bytes = bytes.subspan(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    awaiting_room_ = true;
    watch_.change(EPOLLIN | EPOLLOUT);
  }
  output_.insert(output_.end(), bytes.begin(), bytes.end());
}

void Channel::send(Bytes message) { send_preamble(Encoder().put_bytes(message).bytes()); }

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
  watch_.reset();
  socket_.reset();
}

void Channel::abort() {
  if (socket_) {
    reset_on_close(socket_);
    watch_.reset();
    socket_.reset();
  }
}

void Channel::on_ready(std::uint32_t events) {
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
  if (count <= 0) {
    if (count == 0 && send_error_ != 0) {
      end_for_error(send_error_);
    } else if (count == 0) {
      end({Errc::unreachable, "the connection was closed"});
    } else if (errno != EAGAIN) {
      end_for_error(errno);
    }
    return;
  }
  input_.insert(input_.end(), room.begin(), room.begin() + count);
  Bytes rest = input_;
  while (socket_ && rest.size() >= sizeof(std::uint32_t)) {
    if (load<std::uint32_t>(rest.data()) > longest_message_) {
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
