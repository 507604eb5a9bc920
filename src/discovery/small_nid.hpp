#pragma once

// A small EFA NID has the last two octets of its host's address, and the peer shares the first two.

#include "discovery/peer_table.hpp"

namespace railyard {

/// Where to ping for `endpoint`'s NID, from a host with the IPv4 address `prefix`.
Result<Endpoint> complete_small_nid(const Endpoint& endpoint,
                                    const std::optional<SocketAddress>& prefix);

/// Checks that the host which answered the ping really has the small NID.
Status check_small_nid(const Endpoint& host, const Status& pinged,
                       const std::optional<DiscoveryResult>& result);

}  // namespace railyard
