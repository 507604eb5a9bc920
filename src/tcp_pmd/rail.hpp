#pragma once

// The TCP driver, as the node sees it. Everything here is for the slow path.

#include "pmd/rail.hpp"
#include "tcp_pmd/wire.hpp"

namespace railyard::tcp {

/// The device is an interface or one of the host's addresses. Its one setting is `port`.
pmd::OpenRails open_rails;

/// The rail of a node without `--net`, for the local address of a discovery connection. It does not
/// listen: peers connect to wherever they discovered the node, or else to `local`.
std::unique_ptr<pmd::Rail> open_default_rail(const SocketAddress& local, pmd::RailContext& context);

/// Gives one of this driver's rails a connection that the discovery listener accepted, and whose
/// first bytes, still unread, are `lane_magic`.
void adopt(pmd::Rail& rail, Fd socket);

}  // namespace railyard::tcp
