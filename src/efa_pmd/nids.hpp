#pragma once

// EFA's two kinds of NID.

#include <optional>

#include "base/nid.hpp"
#include "base/socket.hpp"
#include "efa_pmd/wire.hpp"

namespace railyard::efa {

/// The last two octets of the host's IPv4 address, the PCI bus and the devfn: `23.4.0.79@efa`.
Nid small_nid(Net net, const SocketAddress& host, std::array<std::uint8_t, 2> slot);

/// The manager's queue pair and qkey in place of the GID's `fe80:0`: `5:5259::a:bff:fe0c:d@efa`.
/// Nothing, if the GID does not begin so.
std::optional<Nid> large_nid(Net net, const ManagerAddress& manager);
/// Nothing, unless it is a large NID.
std::optional<ManagerAddress> manager_address_of(const Nid& nid);

}  // namespace railyard::efa
