#pragma once

// Addresses and sockets. Every socket is non-blocking and closed on exec.

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <railyard/result.hpp>

#include "base/fd.hpp"

namespace railyard {

/// An IPv4 or IPv6 address and a port. An IPv4-mapped IPv6 address is held as IPv4. A link-local
/// IPv6 address may have a zone, which is an interface of this host and means nothing to another.
class SocketAddress {
 public:
  SocketAddress() = default;
  explicit SocketAddress(const sockaddr& address);
  /// Reads a numeric address, without brackets. A zone, as in `fe80::1%eth0`, must exist.
  static std::optional<SocketAddress> parse(std::string_view host, std::uint16_t port = 0);
  /// Takes what `host_bytes` gives.
  static SocketAddress of_host(Bytes host);
  static SocketAddress local_of(const Fd& socket);
  static SocketAddress remote_of(const Fd& socket);

  [[nodiscard]] int family() const { return storage_.any.sa_family; }
  [[nodiscard]] const sockaddr* data() const { return &storage_.any; }
  [[nodiscard]] socklen_t size() const;

  [[nodiscard]] std::uint16_t port() const;
  [[nodiscard]] SocketAddress with_port(std::uint16_t port) const;
  /// The index of the zone's interface, or 0.
  [[nodiscard]] unsigned zone() const;
  /// Changes only a link-local address.
  [[nodiscard]] SocketAddress with_zone(unsigned interface) const;
  /// The host's 4 or 16 bytes, in network order.
  [[nodiscard]] Bytes host_bytes() const;
  /// An address without a zone matches in any.
  [[nodiscard]] bool same_host(const SocketAddress& other) const;
  [[nodiscard]] bool same_subnet(const SocketAddress& other, unsigned prefix_length) const;
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_wildcard() const;
  /// Whether it is in `fe80::/10`, and so needs a zone.
  [[nodiscard]] bool is_link_local() const;

  [[nodiscard]] std::string host() const;
  /// Writes `10.0.0.5:7988`, `[fd00::5]:7988` or `[fe80::5%eth0]:7988`.
  [[nodiscard]] std::string to_string() const;

 private:
  union Storage {
    sockaddr_in6 v6;
    sockaddr_in v4;
    sockaddr any;
  } storage_{};
};

/// Blocks unless `host` is numeric. IPv4 addresses come first.
Result<std::vector<SocketAddress>> resolve(const std::string& host, std::uint16_t port);

/// `interface` is for `pin_to_interface`, unless it is 0.
Result<Fd> listen_tcp(const SocketAddress& address, unsigned interface = 0);
/// Begins to connect: a failure shows in the first `send` or `recv`.
Result<Fd> connect_tcp(const SocketAddress& to, const std::optional<SocketAddress>& from = {},
                       unsigned interface = 0);
/// The socket sends and receives by this interface alone. Before Linux 5.7 that takes CAP_NET_RAW.
bool pin_to_interface(const Fd& socket, unsigned interface);
/// The index of the interface by which an accepted connection came, or 0 if that is unknown.
unsigned arrival_interface(const Fd& socket);
void set_no_delay(const Fd& socket);
/// The connection fails once what it has sent has gone unacknowledged for this long.
void set_user_timeout(const Fd& socket, Duration limit);
/// Has the kernel probe a connection on which nothing is sent, every second.
void set_keepalive(const Fd& socket, bool on);
/// Closing will drop what is unsent, and tell the peer with a reset.
void reset_on_close(const Fd& socket);
/// The kernel's estimate of the round trip, or zero if it has none.
Duration round_trip_time(const Fd& socket);

/// Sockets in the abstract namespace, which leave nothing behind. `type` is a `SOCK_` constant.
Result<Fd> listen_local(std::string_view name, int type);
Result<Fd> connect_local(std::string_view name, int type);  ///< A full backlog is `try_again`.
std::optional<ucred> peer_credentials(const Fd& socket);

}  // namespace railyard
