#pragma once

// Where a node listens, and the address that it gives out.

#include "base/nid.hpp"
#include "base/socket.hpp"

namespace railyard {

/// Listens at the first address of `place` that this host has, and at a loopback address only if it
/// has no other. It warns if a name other than localhost comes to that. It blocks for a name.
Result<Fd> listen_at(const Endpoint& place);

/// The address for peers to dial, given the setting `advertise`. It logs a guess.
std::string advertised_address(const std::optional<Endpoint>& given, const SocketAddress& bound);

}  // namespace railyard
