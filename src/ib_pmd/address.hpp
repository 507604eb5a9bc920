#pragma once

// rdma_cm knows ports by IP address: on RoCE the one inside a GID, on InfiniBand that of an IPoIB
// interface.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/socket.hpp"
#include "ib_pmd/settings.hpp"
#include "ib_pmd/wire.hpp"
#include "verbs/device.hpp"

namespace railyard::ib {

/// One address by which a port can be reached.
struct PortAddress {
  std::string interface;
  /// Nothing if the interface is down or has no address, or the GID is link-local.
  std::optional<SocketAddress> ip;
  unsigned prefix_length = 0;
  Fabric fabric = Fabric::infiniband;
  std::uint8_t gid_index = 0;  ///< on RoCE
  Gid gid{};                   ///< on RoCE
  std::uint16_t pkey = 0;      ///< on InfiniBand
};

std::vector<PortAddress> list_addresses(const verbs::Device& device, std::uint8_t port);

/// Chooses among the addresses that `interface` (unless it is empty) and the settings allow. It
/// prefers RoCE v2 to v1, then IPv4 to IPv6, then the first.
Result<PortAddress> choose_address(std::span<const PortAddress> addresses,
                                   std::string_view interface, const Settings& settings);

/// Returns the index of the first entry of a P_Key table in the wanted partition, or in any for
/// `any_pkey`. Full membership comes first, since two limited members cannot talk.
std::optional<std::uint16_t> choose_pkey(std::span<const std::uint16_t> table,
                                         std::uint16_t wanted);

}  // namespace railyard::ib
