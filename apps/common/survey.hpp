#pragma once

#include <set>
#include <string>
#include <vector>

#include <railyard/node.hpp>

namespace railyard::apps {

struct RailPair {
  std::string local_nid;
  std::string peer_nid;

  auto operator<=>(const RailPair&) const = default;
};

/// The rails of this node and of a peer.
struct Survey {
  PeerInfo peer;
  std::vector<NodeStatus::Rail> local_rails;
  /// Those that could reach each other, by their drivers' account.
  std::set<RailPair> pairs{};
};

Result<Survey> survey_rails(Node& node, std::string_view address);

}  // namespace railyard::apps
