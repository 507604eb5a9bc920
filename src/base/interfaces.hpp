#pragma once

// The host's network interfaces, and the kernel's routes through them.

#include <span>

#include "base/socket.hpp"

namespace railyard {

/// One address of a network interface.
struct Interface {
  /// All of 127.0.0.0/8 is the loopback interface's, though it lists one address.
  [[nodiscard]] bool has(const SocketAddress& other) const {
    return address.same_host(other) || (address.is_loopback() && is_on_link(other));
  }
  [[nodiscard]] bool is_on_link(const SocketAddress& other) const {
    return address.same_subnet(other, prefix_length);
  }

  std::string name;
  SocketAddress address;
  unsigned prefix_length = 0;
  bool up = true;
  bool running = true;  ///< up, and with a carrier
  unsigned index = 0;
};

/// IPv4 addresses come first, and link-local IPv6 ones last.
Result<std::vector<Interface>> list_all_interfaces();
/// Lists the interfaces that are up, without link-local addresses, or none if they cannot be
/// listed.
std::vector<Interface> list_interfaces();

bool is_own_address(const SocketAddress& address, std::span<const Interface> all);
/// The other interfaces with an address in the same subnet. The kernel's routes favour one of them.
std::vector<Interface> siblings_of(const Interface& interface, std::span<const Interface> all);
/// Whether its name is one that runtimes give to links to this host's containers and guests.
bool serves_guests(const Interface& interface);

/// What the driver of an interface reports.
struct LinkInfo {
  std::string driver{};
  unsigned mbit_per_s = 0;  ///< 0 if it is unknown; for a bond, the sum over its members
  unsigned members = 1;     ///< among which a bond spreads flows
};
LinkInfo link_info_of(const Interface& interface);

/// The kernel's choice for a packet to another host.
struct NextHop {
  unsigned interface = 0;
  bool is_gateway = false;
  SocketAddress source{};  ///< unless the question gave one
};
/// Asks the routing tables, and sends nothing. `by` is the only interface allowed, unless it is 0.
std::optional<NextHop> next_hop(const SocketAddress& to,
                                const std::optional<SocketAddress>& from = {}, unsigned by = 0);

struct OutwardAddress {
  SocketAddress address;
  bool is_guess = false;  ///< no default route decided it, and it may well be wrong
};
/// The address by which other hosts most likely reach this one: that of the default route, or else
/// the best of the rest, down to loopback. `AF_INET6` allows both families.
std::optional<OutwardAddress> outward_address(int family);
/// The outward IPv4 address.
std::optional<SocketAddress> primary_address();

}  // namespace railyard
