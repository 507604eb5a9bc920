#include "base/socket.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <fstream>
#include <memory>

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "base/text.hpp"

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

unsigned count_bits(Bytes bytes) {
  unsigned count = 0;
  for (const std::byte byte : bytes) {
    count += static_cast<unsigned>(std::popcount(std::to_integer<unsigned>(byte)));
  }
  return count;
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
  const std::string text(host);
  Storage parsed{};
  if (::inet_pton(AF_INET, text.c_str(), &parsed.v4.sin_addr) == 1) {
    parsed.v4.sin_family = AF_INET;
  } else if (::inet_pton(AF_INET6, text.c_str(), &parsed.v6.sin6_addr) == 1) {
    parsed.v6.sin6_family = AF_INET6;
  } else {
    return std::nullopt;
  }
  return SocketAddress(parsed.any).with_port(port);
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

Bytes SocketAddress::host_bytes() const {
  return family() == AF_INET ? Bytes(std::as_bytes(std::span(&storage_.v4.sin_addr, 1)))
                             : Bytes(std::as_bytes(std::span(&storage_.v6.sin6_addr, 1)));
}

bool SocketAddress::same_host(const SocketAddress& other) const {
  return std::ranges::equal(host_bytes(), other.host_bytes());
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

bool SocketAddress::is_wildcard() const { return count_bits(host_bytes()) == 0; }

std::string SocketAddress::host() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(family(), host_bytes().data(), text.data(), text.size());
  return text.data();
}

std::string SocketAddress::to_string() const {
  return family() == AF_INET6 ? fmt::format("[{}]:{}", host(), port())
                              : fmt::format("{}:{}", host(), port());
}

Result<std::vector<Interface>> list_all_interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) {
    return system_error("list the network interfaces");
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<Interface> interfaces;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) {
        continue;
      }
      const SocketAddress address(*entry->ifa_addr);
      if (!address.same_subnet(SocketAddress::parse("fe80::").value_or(SocketAddress()), 10)) {
        const unsigned prefix = count_bits(SocketAddress(*entry->ifa_netmask).host_bytes());
        interfaces.push_back({entry->ifa_name, address, prefix, (entry->ifa_flags & IFF_UP) != 0,
                              (entry->ifa_flags & IFF_RUNNING) != 0});
      }
    }
  }
  return interfaces;
}

std::vector<Interface> list_interfaces() {
  auto interfaces = list_all_interfaces().value_or(std::vector<Interface>());
  std::erase_if(interfaces, [](const Interface& interface) { return !interface.up; });
  return interfaces;
}

std::optional<SocketAddress> primary_address() {
  // The kernel lists the routes to one destination best first.
  std::ifstream routes("/proc/thread-self/net/route");
  std::string outward;
  for (std::string line; outward.empty() && std::getline(routes, line);) {
    const auto fields = split(line, '\t');
    const bool is_default = fields.size() > 7 && fields[1] == "00000000" && fields[7] == "00000000";
    outward = is_default ? fields[0] : "";
  }
  std::vector<Interface> interfaces = list_interfaces();
  std::erase_if(interfaces, [](const Interface& one) { return one.address.family() != AF_INET; });
  const auto best = std::ranges::min_element(interfaces, {}, [&outward](const Interface& one) {
    return std::pair(one.name != outward, one.address.is_loopback());
  });
  return best != interfaces.end() ? std::optional(best->address) : std::nullopt;
}

Result<std::vector<SocketAddress>> resolve(const std::string& host, std::uint16_t port) {
  if (const auto numeric = SocketAddress::parse(host, port)) {
    return std::vector{*numeric};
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

Result<Fd> listen_tcp(const SocketAddress& address) {
  Fd socket = open_socket(address.family(), SOCK_STREAM);
  if (socket) {
    set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address.family() == AF_INET6) {
      set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    }
    if (::bind(socket.get(), address.data(), address.size()) == 0 &&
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

Result<Fd> connect_tcp(const SocketAddress& to, const std::optional<SocketAddress>& from) {
  Fd socket = open_socket(to.family(), SOCK_STREAM);
  if (!socket) {
    return system_error("open a socket");
  }
  set_no_delay(socket);
  if (from) {
    // Leaves the choice of port to connect, which can reuse one for another destination.
    set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
  }
  if ((from && ::bind(socket.get(), from->with_port(0).data(), from->size()) != 0) ||
      (::connect(socket.get(), to.data(), to.size()) != 0 && errno != EINPROGRESS)) {
    const int number = errno;
    return fail(Errc::unreachable, "cannot connect to {}: {}", to.to_string(), errno_text(number));
  }
  return socket;
}

void set_no_delay(const Fd& socket) { set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1); }

void set_user_timeout(const Fd& socket, Duration limit) {
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(limit).count();
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT,
             static_cast<int>(std::min<std::int64_t>(milliseconds, INT32_MAX)));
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
