#pragma once

// EFA's two kinds of NID.

#include <optional>

#include "base/nid.hpp"
#include "base/socket.hpp"
#include "efa_pmd/wire.hpp"

namespace railyard::efa {

/// Makes a NID such as `23.4.0.79@efa` from the last two octets of the host's IPv4 address, the PCI
/// bus and the devfn.
Nid small_nid(Net net, const SocketAddress& host, std::array<std::uint8_t, 2> slot);

/// Makes a NID such as `5:5259::a:bff:fe0c:d@efa`, with the manager's queue pair and qkey in place
/// of the GID's `fe80:0`. Gives nothing if the GID does not begin so.
std::optional<Nid> large_nid(Net net, const ManagerAddress& manager);
/// Gives nothing unless `nid` is a large NID.
std::optional<ManagerAddress> manager_address_of(const Nid& nid);

}  // namespace railyard::efa
