#pragma once

// Interfaces that share a subnet. Left to itself, Linux sends by one of them whatever the source
// address, and answers ARP for each address on all of them.

#include "base/interfaces.hpp"

namespace railyard::tcp {

/// The value of `net.ipv4.conf.*.NAME` that applies to an interface.
unsigned ipv4_setting(const Interface& interface, std::string_view name);
/// Whether `rp_filter` drops what comes by another interface than the answer would take.
bool filters_strictly(const Interface& interface);

enum class Pin : std::uint8_t {
  none,      ///< it does not go by a shared subnet, or cannot be pinned and need not be
  optional,  ///< the routes favour its interface, at least for now
  needed,
};
/// What `pin_to_interface` would do for a connection between `interface` and `peer`. The error says
/// why the connection goes by a sibling, and yet cannot be pinned.
Result<Pin> pinning_for(const Interface& interface, const SocketAddress& peer,
                        std::span<const Interface> all);

/// Corrects, within about a second, the neighbours that have a sibling's MAC address for this
/// interface. It needs no privilege.
void announce_address(const Interface& interface, std::span<const Interface> all);

}  // namespace railyard::tcp
