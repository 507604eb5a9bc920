#include "core/wire.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>

namespace vnic {
namespace {

constexpr LinkId listener_id = 0;
constexpr int packets_per_poll = 16;

Fd packet_socket() { return Fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "socket"); }

int with_address(decltype(::connect)& call, const Fd& socket, const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

/// False if the socket is full. If the peer has ended, reading will say so.
bool try_send(const Fd& socket, std::initializer_list<Bytes> parts) {
  std::array<iovec, 4> vectors{};
  msghdr message{};
  message.msg_iov = vectors.data();
  for (const Bytes part : parts) {
    vectors.at(message.msg_iovlen++) = {const_cast<std::byte*>(part.data()), part.size()};
  }
  if (sendmsg(socket.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0 || errno == EPIPE ||
      errno == ECONNRESET) {
    return true;
  }
  if (errno == EFAULT) {
    die("the device read registered memory that has been unmapped; deregister it first");
  }
  if (errno != EAGAIN && errno != ENOBUFS) {
    checked(-1, "sendmsg");
  }
  return false;
}

}  // namespace

Wire::Wire(const Fabric& fabric, std::string protocol, Receiver& receiver)
    : fabric_(fabric),
      protocol_(std::move(protocol)),
      receiver_(receiver),
      epoll_(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"),
      listener_(packet_socket()) {
  const Fd folder = open_sockets_of(fabric.settings().host);
  checked(with_address(::bind, listener_, socket_name(folder, fabric.process())), "bind");
  checked(listen(listener_.get(), SOMAXCONN), "listen");
  watch(EPOLL_CTL_ADD, listener_.get(), listener_id, EPOLLIN);
}

Fd Wire::open_sockets_of(std::uint16_t host) const {
  const auto path = Host::folder(fabric_.settings().fabric, host) / "sockets";
  return Fd(open(path.c_str(), O_PATH | O_CLOEXEC), path);
}

// A socket's address holds only 107 bytes, so it goes through the open folder.
std::string Wire::socket_name(const Fd& folder, std::uint32_t process) const {
  return folder.path() + "/" + protocol_ + "." + std::to_string(process);
}

LinkId Wire::link_to(std::uint16_t host, std::uint32_t process) {
  if (const auto known = dialled_.find({host, process}); known != dialled_.end()) {
    return known->second;
  }
  Fd socket = packet_socket();
  const Fd folder = open_sockets_of(host);
  if (with_address(::connect, socket, socket_name(folder, process)) == 0) {
    return dialled_[{host, process}] = add(std::move(socket));
  }
  if (errno != ECONNREFUSED) {
    checked(-1, "connect");
  }
  return 0;
}

LinkId Wire::add(Fd socket) {
  const int room = 1 << 20;  // the kernel grants what it may
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
  watch(EPOLL_CTL_ADD, socket.get(), ++last_link_, EPOLLIN);
  links_.emplace(last_link_, Link{std::move(socket), {}});
  return last_link_;
}

void Wire::watch(int operation, int fd, LinkId id, std::uint32_t events) const {
  epoll_event event{.events = events, .data = {.u64 = id}};
  checked(epoll_ctl(epoll_.get(), operation, fd, &event), "epoll_ctl");
}

void Wire::send(LinkId id, std::initializer_list<Bytes> parts) {
  const auto found = links_.find(id);
  if (found == links_.end()) {
    return;
  }
  Link& link = found->second;
  if (link.backlog.empty()) {
    if (try_send(link.socket, parts)) {
      return;
    }
    watch(EPOLL_CTL_MOD, link.socket.get(), id, EPOLLIN | EPOLLOUT);
  }
  auto& packet = link.backlog.emplace_back();
  for (const Bytes part : parts) {
    packet.insert(packet.end(), part.begin(), part.end());
  }
}

bool Wire::poll() {
  std::array<epoll_event, 16> events{};
  const int count = std::max(0, epoll_wait(epoll_.get(), events.data(), events.size(), 0));
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(count))) {
    const LinkId id = event.data.u64;
    if (id == listener_id) {
      add(Fd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept"));
      continue;
    }
    if ((event.events & EPOLLOUT) != 0) {
      flush(id, links_.at(id));
    }
    if ((event.events & ~EPOLLOUT) != 0) {
      receive(id, links_.at(id));
    }
  }
  return count > 0;
}

void Wire::flush(LinkId id, Link& link) {
  while (!link.backlog.empty() && try_send(link.socket, {link.backlog.front()})) {
    link.backlog.pop_front();
  }
  if (link.backlog.empty()) {
    watch(EPOLL_CTL_MOD, link.socket.get(), id, EPOLLIN);
  }
}

void Wire::receive(LinkId id, const Link& link) {
  for (int i = 0; i < packets_per_poll; ++i) {
    const ssize_t size = recv(link.socket.get(), inbox_.data(), inbox_.size(), MSG_DONTWAIT);
    if (size < 0) {
      return;  // ECONNRESET too: it comes once, ahead of the packets that are still queued
    }
    if (size == 0) {
      // A child between fork and exec may hold the socket, so closing it is not enough.
      watch(EPOLL_CTL_DEL, link.socket.get(), id, 0);
      links_.erase(id);
      std::erase_if(dialled_, [id](const auto& entry) { return entry.second == id; });
      receiver_.on_hangup(id);
      return;
    }
    receiver_.on_packet(id, std::span(inbox_).first(static_cast<std::size_t>(size)));
  }
}

}  // namespace vnic
