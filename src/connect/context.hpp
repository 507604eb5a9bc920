#pragma once

#include <unordered_map>

#include "connect/rail_set.hpp"
#include "discovery/discovery.hpp"
#include "worker/worker_core.hpp"

namespace railyard {

class PeerState;
class SessionRecord;

/// What the parts of connection management share. The slow path owns all of it.
struct ConnectContext {
  EventLoop& loop;
  const Settings& settings;
  RailSet& rails;
  Discovery& discovery;
  PeerTable& table;
  const std::vector<std::shared_ptr<WorkerCore>>& workers;

  /// The peers that have not been lost, by `key_of`. `PeerState::of` adds to them.
  std::unordered_map<std::uint64_t, std::shared_ptr<PeerState>> peers{};
  std::unordered_map<const SessionCore*, std::shared_ptr<SessionRecord>> records{};
  /// Each attempt at a lane holds a copy, so that its use count says how many are under way.
  std::shared_ptr<void> attempts = std::make_shared<char>();
  // `NodeStatus` numbers peers and lanes from 1, and never uses a number again.
  std::uint64_t last_peer_id = 0;
  std::uint64_t last_lane_id = 0;
};

}  // namespace railyard
