#include "shm_pmd/channel.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "base/codec.hpp"

namespace railyard::shm {
namespace {

struct alignas(cmsghdr) Control {
  std::array<std::byte, CMSG_SPACE(max_packet_files * sizeof(int))> bytes{};
};

// The kernel closes any descriptor that does not fit, so all that arrive find an owner.
static_assert(sizeof(Control) == CMSG_LEN(max_packet_files * sizeof(int)));

void take_files(const msghdr& message, Packet& packet) {
  const cmsghdr* const header = CMSG_FIRSTHDR(&message);
  if (header == nullptr || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) {
    return;
  }
  const auto* const numbers = reinterpret_cast<const std::byte*>(CMSG_DATA(header));
  for (std::size_t index = 0; index < (header->cmsg_len - CMSG_LEN(0)) / sizeof(int); ++index) {
    packet.files.at(index).reset(load<int>(numbers + index * sizeof(int)));
  }
}

}  // namespace

bool send_packet(const Fd& socket, Bytes bytes, std::span<const int> files) {
  iovec vector{const_cast<std::byte*>(bytes.data()), bytes.size()};
  Control control;
  msghdr message{};
  message.msg_iov = &vector;
  message.msg_iovlen = 1;
  if (!files.empty()) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_SPACE(files.size_bytes());
    auto* const header = reinterpret_cast<cmsghdr*>(&control);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(files.size_bytes());
    copy_bytes(control.bytes.data() + CMSG_LEN(0), std::as_bytes(files));
  }
  return ::sendmsg(socket.get(), &message, MSG_NOSIGNAL) >= 0;
}

Packet receive_packet(const Fd& socket, MutableBytes buffer) {
  iovec vector{buffer.data(), buffer.size()};
  Control control;
  msghdr message{};
  message.msg_iov = &vector;
  message.msg_iovlen = 1;
  message.msg_control = &control;
  message.msg_controllen = sizeof control;

  Packet packet;
  const ssize_t size = ::recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
  if (size < 0) {
    packet.state = errno == EAGAIN ? Packet::State::none : Packet::State::hung_up;
    return packet;
  }
  packet.state = size == 0 ? Packet::State::hung_up : Packet::State::arrived;
  packet.bytes = buffer.first(static_cast<std::size_t>(size));
  take_files(message, packet);
  return packet;
}

Result<Fd> Doorbell::create_file() {
  return create_shared_memory("railyard-doorbell", sizeof(Word));
}

Result<std::shared_ptr<Doorbell>> Doorbell::map(const Fd& file) {
  auto page = Mapping::of(file, sizeof(Word));
  if (!page) {
    return page.error();
  }
  return std::make_shared<Doorbell>(std::move(*page));
}

bool Channel::wake_peer() const {
  // A socket that is full, or has lost its peer, is readable there already.
  if (!send_packet(socket, bytes_of(std::uint8_t{})) && errno != EAGAIN && errno != EPIPE &&
      errno != ECONNRESET) {
    return false;
  }
  peer_doorbell->ring();
  return true;
}

void Channel::hang_up() const {
  ::shutdown(socket.get(), SHUT_RDWR);
  own_doorbell->ring();
  peer_doorbell->ring();
}

}  // namespace railyard::shm
