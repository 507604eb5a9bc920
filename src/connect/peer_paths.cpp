#include "connect/peer_paths.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace railyard {
namespace {

void take_local(PeerPaths::Pair& pair, const LocalRail& rail) {
  pair.local = rail.describe();
  pair.position = rail.position;
  pair.link_health = rail.health;
  pair.fault = rail.fault;
}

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

std::string why_failed(const PeerPaths::Pair& pair) {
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

}  // namespace

LaneConfig PeerPaths::Pair::config() const {
  using enum LaneConfig::AdminState;
  const LaneConfig::AdminState admin_state = leaving() ? drain : serve;
  return {.admin_state = up() ? admin_state : close,
          .attributes = {.failed = health.failed() || link_health.damped(),
                         .priority =
                             local.priority + std::min(remote.priority, UINT_MAX - local.priority),
                         .type = local.nid.net.type,
                         .degraded = health.degraded() || link_health.degraded(),
                         .local = position,
                         .peer_numa_node = remote.numa_node,
                         .peer_gpu_distances = remote.gpu_distances},
          .recovering = health.score() != Health::full,
          .may_widen = width(true) > width(false),
          .fault = fault};
}

unsigned PeerPaths::Pair::width(bool busy) const {
  const auto [fewer, more] = std::minmax(local.lanes, remote.lanes);
  if (local.nid.net.type == NetType::shm) {
    return 1;
  }
  if (local.lanes_are_set != remote.lanes_are_set) {
    return (local.lanes_are_set ? local : remote).lanes;
  }
  if (local.lanes_are_set) {
    return fewer;
  }
  // A slow link cannot fill a fast one, but a bond at either end needs more than one lane.
  return busy ? std::min(more, 2 * fewer) : 1;
}

std::string PeerPaths::Pair::name() const {
  return fmt::format("{} to {}", local.nid.to_string(), remote.nid.to_string());
}

void PeerPaths::refresh(std::span<LocalRail* const> rails, const NodeInfo& node_info,
                        const pmd::Route& route, Deadline now) {
  std::map<RailPair, Pair> old = std::exchange(pairs_, {});
  for (const LocalRail* const rail : rails) {
    const Net net = rail->driver->describe().nid.net;
    for (const pmd::RailInfo& remote : node_info.rails) {
      if (remote.nid.net != net) {
        continue;
      }
      const auto known = old.extract({rail->id, remote.id});
      Pair& pair = pairs_[{rail->id, remote.id}] = known ? std::move(known.mapped()) : Pair();
      const bool was_up = known && pair.up();
      take_local(pair, *rail);
      pair.remote = remote;
      pair.remote.up = remote.up || pair.revived;
      pair.advertised = true;
      // A driver knows no distance while an end is down, but the pair must keep its place.
      if ((remote.up && pair.local.up) || !pair.distance) {
        pair.distance = rail->driver->distance_to(remote, route);
      }
      if (was_up && !pair.up() && pair.tried) {
        pair.health.on_failure(now);
        pair.connects = false;
        pair.last_failure.reset();
      } else if (!was_up && pair.up()) {
        pair.next_probe = now;
      }
    }
  }
  for (auto& [ids, pair] : old) {
    if (pair.lanes != 0) {
      const auto rail = std::ranges::find(rails, ids.local, &LocalRail::id);
      if (rail != rails.end()) {
        take_local(pair, **rail);
      }
      pair.remote.leaving = pair.advertised;
      pairs_[ids] = std::move(pair);
    }
  }
}

void PeerPaths::on_new_node_info() {
  for (auto& [ids, pair] : pairs_) {
    pair.revived = false;
  }
}

PeerPaths::Pair& PeerPaths::ensure(const LocalRail& rail, std::uint16_t remote) {
  const auto [place, added] = pairs_.try_emplace({rail.id, remote});
  Pair& pair = place->second;
  if (added) {
    take_local(pair, rail);
    pair.remote.nid = {"?", pair.local.nid.net};
  }
  return pair;
}

PeerPaths::Pair* PeerPaths::find(RailPair rails) {
  const auto found = pairs_.find(rails);
  return found == pairs_.end() ? nullptr : &found->second;
}

std::map<RailPair, Use> PeerPaths::plan(const RailFilter& filter, const Refusals& refusals,
                                        std::span<const Gpus> gpus) const {
  std::vector<Candidate> candidates;
  for (const auto& [ids, pair] : pairs_) {
    if (filter.allow(pair.local.nid, pair.remote.nid) && pair.distance) {
      // A pair that is down takes part as a failed one, so that the others keep their partners.
      Candidate& added = candidates.emplace_back(ids, *pair.distance, pair.config().attributes);
      added.attributes.failed =
          added.attributes.failed || !pair.up() || pair.leaving() || refusals.contains(ids);
    }
  }
  const std::vector<Use> uses = plan_lanes(candidates, gpus);
  std::map<RailPair, Use> by_pair;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    by_pair[candidates[index].rails] = uses[index];
  }
  return by_pair;
}

std::vector<RailPair> PeerPaths::wanted(const RailFilter& filter, const Refusals& refusals,
                                        std::span<const Gpus> gpus) const {
  std::vector<RailPair> wanted;
  for (const auto& [ids, use] : plan(filter, refusals, gpus)) {
    // A rail that the peer said was down is probed too, since word of its return may have no way to
    // come.
    const Pair& pair = pairs_.at(ids);
    if (use == Use::lane && pair.local.up && (pair.remote.up || pair.tried) && !pair.leaving()) {
      wanted.push_back(ids);
    }
  }
  return wanted;
}

PathCost PeerPaths::best_between(const Gpus& gpus, const RailFilter& filter,
                                 const Refusals& refusals) const {
  PathCost best{.failed = true, .priority = UINT_MAX};
  for (const RailPair ids : wanted(filter, refusals, {&gpus, 1})) {
    if (const Pair& pair = pairs_.at(ids); pair.up() && !refusals.contains(ids)) {
      best = std::min(best, cost_of(pair.config().attributes, {.gpus = gpus}));
    }
  }
  return best;
}

NodeStatus::Path PeerPaths::describe(const Pair& pair, std::optional<Use> use) const {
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
    PathCost best = cost;
    for (const auto& [ids, other] : pairs_) {
      if (other.lanes != 0 && other.up() && !other.leaving()) {
        best = std::min(best, cost_of(other.config().attributes, {}));
      }
    }
    path.state = cost == best ? "active" : "standby";
    path.reason = why_outranked(cost, best);
  }
  return path;
}

void PeerPaths::describe(const NodeInfo& node_info, NodeStatus::Peer& peer) const {
  const auto uses = plan({}, {});
  for (const pmd::RailInfo& remote : node_info.rails) {
    NodeStatus::PeerRail rail{remote.nid.to_string(), std::string(remote.nid.net.driver()),
                              remote.up ? "up" : "down", remote.up ? Health::full : 0,
                              "no rail of this node can reach it"};
    // A rail is as good as the best that has been done with it.
    std::optional<std::tuple<bool, bool, unsigned>> best;
    for (const auto& [ids, pair] : pairs_) {
      if (ids.remote != remote.id || (!pair.distance && !pair.tried && pair.up())) {
        continue;
      }
      const auto use = uses.find(ids);
      const NodeStatus::Path& path = peer.paths.emplace_back(
          describe(pair, use == uses.end() ? std::nullopt : std::optional(use->second)));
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
