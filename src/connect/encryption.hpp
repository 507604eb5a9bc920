#pragma once

// Which lanes are encrypted, and with which keys. All that is consulted here came through
// discovery or in a signed ticket, so no one between the nodes has a say.

#include "config/settings.hpp"
#include "discovery/ticket.hpp"
#include "pmd/lane_keys.hpp"

namespace railyard {

/// Whether a lane between these rails need not be encrypted. The connector says so in its ticket,
/// and the acceptor checks that for its own rail, since it may not have heard of the other yet.
bool may_go_in_clear(const Settings& settings, const Peer& peer, std::initializer_list<Nid> rails);

/// One side's keys for the lane that the connector's ticket opens; nothing if it is in the clear.
std::optional<pmd::LaneKeys> lane_keys(const Ticket& ticket, const Digest& secret, Side side);

}  // namespace railyard
