#pragma once

// The driver for AWS's Elastic Fabric Adapter. docs/efa.md describes it.

#include "pmd/rail.hpp"

namespace railyard::efa {

/// What the driver alone needs of its node, in `RailContext::state`.
struct Hooks {
  /// Takes a socket that leads to a node which has dialled a rail itself, for discovery without
  /// TCP. It may be empty.
  Function<void(Fd, std::string origin)> on_stream;
};

/// Opens one rail for each device.
Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context);

// The rails given to these two functions must be this driver's.

/// The IPv4 address whose first two octets complete the small NIDs on its net.
std::optional<SocketAddress> host_address_of(const pmd::Rail& rail);

/// Connects a socket to the node that has the large NID `peer`, through the first of `rails` that
/// reaches it. There the other end goes to `Hooks::on_stream`.
std::unique_ptr<pmd::Attempt> open_stream(std::span<pmd::Rail* const> rails, const Nid& peer,
                                          Function<void(Result<Fd>)> on_done);

}  // namespace railyard::efa
