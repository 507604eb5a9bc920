#include "base/socket.hpp"

#include <arpa/inet.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "base/codec.hpp"
#include "base/errors.hpp"
#include "base/fork.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

Fd open_socket(int family, int type) {
  return closed_on_fork(::socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

void set_option(const Fd& socket, int level, int name, int value) {
  ::setsockopt(socket.get(), level, name, &value, sizeof value);
}

SocketAddress ask_address(const Fd& socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  return ask(socket.get(), address, &size) == 0 ? SocketAddress(*address) : SocketAddress();
}

/// Applies `action`, which is bind or connect, to an abstract name.
bool with_local_name(const Fd& socket, std::string_view name,
                     int (*action)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  if (name.size() >= sizeof address.sun_path) {
    errno = ENAMETOOLONG;
    return false;
  }
  name.copy(&address.sun_path[1], name.size());
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  return action(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0;
}

/// Takes an interface's name or its index, and returns 0 if there is no such interface.
unsigned index_of_zone(const std::string& zone) {
  if (const unsigned named = ::if_nametoindex(zone.c_str()); named != 0) {
    return named;
  }
  std::array<char, IF_NAMESIZE> name{};
  const auto index = static_cast<unsigned>(parse_number(zone, 1, INT32_MAX).value_or(0));
  return ::if_indextoname(index, name.data()) != nullptr ? index : 0;
}

}  // namespace

SocketAddress::SocketAddress(const sockaddr& address) {
  if (address.sa_family == AF_INET) {
    std::memcpy(&storage_.v4, &address, sizeof storage_.v4);
  } else if (address.sa_family == AF_INET6) {
    const sockaddr_in6 v6 = *reinterpret_cast<const sockaddr_in6*>(&address);
    if (IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) {
      storage_.v4 = {AF_INET, v6.sin6_port, {v6.sin6_addr.s6_addr32[3]}, {}};
    } else {
      storage_.v6 = v6;
    }
  }
}

std::optional<SocketAddress> SocketAddress::parse(std::string_view host, std::uint16_t port) {
  if (host.find('\0') != std::string_view::npos) {
    return std::nullopt;
  }
  const std::size_t percent = host.find('%');
  const std::string text(host.substr(0, percent));
  Storage parsed{};
  if (::inet_pton(AF_INET, text.c_str(), &parsed.v4.sin_addr) == 1) {
    parsed.v4.sin_family = AF_INET;
  } else if (::inet_pton(AF_INET6, text.c_str(), &parsed.v6.sin6_addr) == 1) {
    parsed.v6.sin6_family = AF_INET6;
  } else {
    return std::nullopt;
  }
  const SocketAddress address = SocketAddress(parsed.any).with_port(port);
  if (percent == std::string_view::npos) {
    return address;
  }
  const SocketAddress zoned =
      address.with_zone(index_of_zone(std::string(host.substr(percent + 1))));
  return zoned.zone() != 0 ? std::optional(zoned) : std::nullopt;
}

SocketAddress SocketAddress::of_host(Bytes host) {
  Storage made{};
  if (host.size() == sizeof(in_addr)) {
    made.v4 = {AF_INET, 0, load<in_addr>(host.data()), {}};
  } else {
    made.v6 = {AF_INET6, 0, 0, load<in6_addr>(host.data()), 0};
  }
  return SocketAddress(made.any);
}

SocketAddress SocketAddress::local_of(const Fd& socket) {
  return ask_address(socket, ::getsockname);
}

SocketAddress SocketAddress::remote_of(const Fd& socket) {
  return ask_address(socket, ::getpeername);
}

socklen_t SocketAddress::size() const {
  return family() == AF_INET ? sizeof storage_.v4 : sizeof storage_.v6;
}

// The port has the same place in both families.
static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));

std::uint16_t SocketAddress::port() const { return ntohs(storage_.v6.sin6_port); }

SocketAddress SocketAddress::with_port(std::uint16_t port) const {
  SocketAddress copy = *this;
  copy.storage_.v6.sin6_port = htons(port);
  return copy;
}

unsigned SocketAddress::zone() const { return is_link_local() ? storage_.v6.sin6_scope_id : 0; }

SocketAddress SocketAddress::with_zone(unsigned interface) const {
  SocketAddress copy = *this;
  if (is_link_local()) {
    copy.storage_.v6.sin6_scope_id = interface;
  }
  return copy;
}

Bytes SocketAddress::host_bytes() const {
  return family() == AF_INET ? Bytes(std::as_bytes(std::span(&storage_.v4.sin_addr, 1)))
                             : Bytes(std::as_bytes(std::span(&storage_.v6.sin6_addr, 1)));
}

bool SocketAddress::same_host(const SocketAddress& other) const {
  return std::ranges::equal(host_bytes(), other.host_bytes()) &&
         (zone() == other.zone() || zone() == 0 || other.zone() == 0);
}

bool SocketAddress::same_subnet(const SocketAddress& other, unsigned prefix_length) const {
  const Bytes ours = host_bytes();
  const Bytes theirs = other.host_bytes();
  if (ours.size() != theirs.size() || prefix_length > ours.size() * 8) {
    return false;
  }
  for (unsigned bit = 0; bit < prefix_length; ++bit) {
    if (((ours[bit / 8] ^ theirs[bit / 8]) & (std::byte{0x80} >> (bit % 8))) != std::byte{}) {
      return false;
    }
  }
  return true;
}

bool SocketAddress::is_loopback() const {
  return family() == AF_INET ? host_bytes()[0] == std::byte{127}
                             : IN6_IS_ADDR_LOOPBACK(&storage_.v6.sin6_addr);
}

bool SocketAddress::is_wildcard() const {
  return std::ranges::all_of(host_bytes(), [](std::byte byte) { return byte == std::byte{}; });
}

bool SocketAddress::is_link_local() const {
  return family() == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&storage_.v6.sin6_addr);
}

std::string SocketAddress::host() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(family(), host_bytes().data(), text.data(), text.size());
  if (zone() == 0) {
    return text.data();
  }
  std::array<char, IF_NAMESIZE> name{};
  return ::if_indextoname(zone(), name.data()) != nullptr
             ? fmt::format("{}%{}", text.data(), name.data())
             : fmt::format("{}%{}", text.data(), zone());
}

std::string SocketAddress::to_string() const {
  return family() == AF_INET6 ? fmt::format("[{}]:{}", host(), port())
                              : fmt::format("{}:{}", host(), port());
}

Result<std::vector<SocketAddress>> resolve(const std::string& host, std::uint16_t port) {
  if (const auto numeric = SocketAddress::parse(host, port)) {
    if (numeric->is_link_local() && numeric->zone() == 0) {
      return fail(Errc::bad_config,
                  "{0} is link-local, so it needs a zone; add this host's interface on that link, "
                  "as in {0}%eth0",
                  host);
    }
    return std::vector{*numeric};
  }
  if (const std::size_t percent = host.find('%'); percent != std::string::npos) {
    return fail(Errc::no_device,
                "this host has no interface {}, the zone of {}; give its own interface on that "
                "link, as `ip link` lists it",
                quote(host.substr(percent + 1)), printable(host));
  }
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), nullptr, &hints, &first); error != 0) {
    return fail(Errc::unreachable, "cannot resolve {}: {}; check the name, or use an IP address",
                quote(host), ::gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family == family) {
        addresses.push_back(SocketAddress(*entry->ai_addr).with_port(port));
      }
    }
  }
  return addresses;
}

Result<Fd> listen_tcp(const SocketAddress& address, unsigned interface) {
  Fd socket = open_socket(address.family(), SOCK_STREAM);
  if (socket) {
    set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address.family() == AF_INET6) {
      set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    }
    if ((interface == 0 || pin_to_interface(socket, interface)) &&
        ::bind(socket.get(), address.data(), address.size()) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0) {
      return socket;
    }
  }
  const int number = errno;
  const std::string where = address.to_string();
  if (number == EADDRINUSE) {
    return fail(Errc::in_use,
                "cannot listen on {}: the port is in use; stop its user, or choose another port "
                "(0 picks a free one)",
                where);
  }
  if (number == EADDRNOTAVAIL) {
    return fail(Errc::no_device,
                "cannot listen on {}: no interface has this address; choose one that `ip address` "
                "lists",
                where);
  }
  return system_error("listen on " + where, number);
}

Result<Fd> connect_tcp(const SocketAddress& to, const std::optional<SocketAddress>& from,
                       unsigned interface) {
  Fd socket = open_socket(to.family(), SOCK_STREAM);
  if (!socket) {
    return system_error("open a socket");
  }
  set_no_delay(socket);
  if (from) {
    // Leaves the choice of port to connect, which can reuse one for another destination.
    set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
  }
  if ((interface != 0 && !pin_to_interface(socket, interface)) ||
      (from && ::bind(socket.get(), from->with_port(0).data(), from->size()) != 0) ||
      (::connect(socket.get(), to.data(), to.size()) != 0 && errno != EINPROGRESS)) {
    return Error(Errc::unreachable, errno_text(errno));
  }
  return socket;
}

bool pin_to_interface(const Fd& socket, unsigned interface) {
  std::array<char, IF_NAMESIZE> name{};
  return ::if_indextoname(interface, name.data()) != nullptr &&
         ::setsockopt(socket.get(), SOL_SOCKET, SO_BINDTODEVICE, name.data(), name.size()) == 0;
}

unsigned arrival_interface(const Fd& socket) {
  // A stream socket keeps the packet information of its handshake, as a control message.
  const bool is_v4 = SocketAddress::local_of(socket).family() == AF_INET;
  const int level = is_v4 ? IPPROTO_IP : IPPROTO_IPV6;
  const int option = is_v4 ? IP_PKTINFO : IPV6_RECVPKTINFO;
  std::array<std::byte, CMSG_SPACE(sizeof(in6_pktinfo))> message{};
  socklen_t size = message.size();
  set_option(socket, level, option, 1);
  ::getsockopt(socket.get(), level, is_v4 ? IP_PKTOPTIONS : IPV6_2292PKTOPTIONS, message.data(),
               &size);
  set_option(socket, level, option, 0);
  const std::byte* const info = &message[CMSG_LEN(0)];
  return is_v4 ? static_cast<unsigned>(load<in_pktinfo>(info).ipi_ifindex)
               : load<in6_pktinfo>(info).ipi6_ifindex;
}

void set_no_delay(const Fd& socket) { set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1); }

void set_user_timeout(const Fd& socket, Duration limit) {
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(limit).count();
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT,
             static_cast<int>(std::min<std::int64_t>(milliseconds, INT32_MAX)));
}

void set_keepalive(const Fd& socket, bool on) {
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, on ? 1 : 0);
}

void reset_on_close(const Fd& socket) {
  const linger none{.l_onoff = 1, .l_linger = 0};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &none, sizeof none);
}

Duration round_trip_time(const Fd& socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  ::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return std::chrono::microseconds(info.tcpi_rtt);
}

Result<Fd> listen_local(std::string_view name, int type) {
  Fd socket = open_socket(AF_UNIX, type);
  if (socket && with_local_name(socket, name, ::bind) && ::listen(socket.get(), SOMAXCONN) == 0) {
    return socket;
  }
  return errno == EADDRINUSE ? Error(Errc::in_use) : system_error("listen on a local socket");
}

Result<Fd> connect_local(std::string_view name, int type) {
  Fd socket = open_socket(AF_UNIX, type);
  if (!socket) {
    return system_error("open a socket");
  }
  if (!with_local_name(socket, name, ::connect)) {
    const int number = errno;
    return fail(number == EAGAIN ? Errc::try_again : Errc::unreachable,
                "cannot connect to the local socket {}: {}", quote(name), errno_text(number));
  }
  return socket;
}

std::optional<ucred> peer_credentials(const Fd& socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) {
    return std::nullopt;
  }
  return credentials;
}

}  // namespace railyard
