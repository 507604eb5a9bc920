#pragma once

#include "connect/path.hpp"
#include "rails/plan.hpp"

namespace railyard {

/// Fills in a peer's `rails` and `paths`, with the reason why each is not in use.
void describe_paths(const std::map<RailPair, Path>& paths, const std::map<RailPair, Use>& uses,
                    std::span<const pmd::RailInfo> peer_rails, NodeStatus::Peer& peer);

}  // namespace railyard
