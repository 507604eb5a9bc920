#include "connect/path_status.hpp"

#include <algorithm>

namespace railyard {
namespace {

std::string_view why_unused(std::optional<Use> use) {
  switch (use.value_or(Use::lane)) {
    case Use::redundant:
      return "both rails have another partner";
    case Use::detour:
      return "both rails have a nearer partner";
    case Use::not_needed:
      return "shared memory reaches the peer";
    case Use::lane:
      break;
  }
  return use ? "no session has a lane on it now" : "only the peer can connect it";
}

std::string why_failed(const Path& pair) {
  if (!pair.up()) {
    return pair.local.up ? "the peer's rail is down" : "this node's rail is down";
  }
  if (pair.health.broken() && pair.last_failure) {
    return std::string(pair.last_failure->detail());
  }
  return pair.health.damped() || pair.link_health.damped()
             ? "it has been flapping, and must stay up a while"
             : "it has not answered since it failed";
}

NodeStatus::Path describe(const Path& pair, std::optional<Use> use,
                          const std::optional<PathCost>& best) {
  NodeStatus::Path path{
      .local_nid = pair.local.nid.to_string(),
      .peer_nid = pair.remote.nid.to_string(),
      .driver = std::string(pair.local.nid.net.driver()),
      .state = "unused",
      .reason = std::string(why_unused(use)),
      .health = pair.up() ? std::min(pair.health.score(), pair.link_health.score()) : 0,
      .lanes = pair.lanes};
  const PathCost cost = cost_of(pair.config().attributes, {});
  // Nobody probes a fallback pair that is no longer wanted, so its last failure is old news.
  const bool dropped = pair.lanes == 0 && use.value_or(Use::lane) != Use::lane;
  if (!pair.up() || (cost.failed && !dropped)) {
    path.state = "failed";
    path.reason = why_failed(pair);
  } else if (pair.leaving()) {
    path.reason = "a rail is being removed";
  } else if (pair.lanes == 0 && pair.last_refusal) {
    path.reason = pair.last_refusal->detail();
  } else if (pair.lanes != 0) {
    path.state = cost == best ? "active" : "standby";
    path.reason = why_outranked(cost, best.value_or(cost));
  }
  return path;
}

}  // namespace

void describe_paths(const std::map<RailPair, Path>& paths, const std::map<RailPair, Use>& uses,
                    std::span<const pmd::RailInfo> peer_rails, NodeStatus::Peer& peer) {
  std::optional<PathCost> least;
  for (const auto& [ids, pair] : paths) {
    if (pair.lanes != 0 && pair.up() && !pair.leaving()) {
      const PathCost cost = cost_of(pair.config().attributes, {});
      least = std::min(least.value_or(cost), cost);
    }
  }
  for (const pmd::RailInfo& remote : peer_rails) {
    NodeStatus::PeerRail rail{remote.nid.to_string(), std::string(remote.nid.net.driver()),
                              remote.up ? "up" : "down", remote.up ? Health::full : 0,
                              "no rail of this node can reach it"};
    // A rail is as good as the best that has been done with it.
    std::optional<std::tuple<bool, bool, unsigned>> best;
    for (const auto& [ids, pair] : paths) {
      if (ids.remote != remote.id) {
        continue;
      }
      const auto use = uses.find(ids);
      const NodeStatus::Path& path = peer.paths.emplace_back(
          describe(pair, use == uses.end() ? std::nullopt : std::optional(use->second), least));
      const std::tuple rank(path.state == "active", pair.tried, pair.health.score());
      if (!best || *best < rank) {
        best = rank;
        rail.reason = path.reason;
        if (remote.up) {
          const char* const working = pair.health.degraded() ? "degraded" : "up";
          rail.state = pair.health.failed() ? "failed" : working;
          rail.health = pair.health.score();
        }
      }
    }
    peer.rails.push_back(std::move(rail));
  }
}

}  // namespace railyard
