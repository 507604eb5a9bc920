#include "connect/peer_paths.hpp"

#include <algorithm>

#include "connect/path_status.hpp"
#include "discovery/peer.hpp"

namespace railyard {
namespace {

const pmd::RailInfo* find_rail(std::span<const pmd::RailInfo> rails, std::uint16_t id) {
  const auto found = std::ranges::find(rails, id, &pmd::RailInfo::id);
  return found != rails.end() ? &*found : nullptr;
}

/// A rail that the peer said was down is probed too, since word of its return may have no way to
/// come.
bool is_worth_dialling(const Path& path) {
  return path.local.up && (path.remote.up || path.tried) && !path.leaving();
}

}  // namespace

void PeerPaths::refresh(Deadline now) {
  const std::vector<LocalRail*> rails = rails_.visible(peer_.route());
  for (auto place = paths_.begin(); place != paths_.end();) {
    auto& [ids, path] = *place;
    const auto rail = std::ranges::find(rails, ids.local, &LocalRail::id);
    const pmd::RailInfo* const remote = find_rail(peer_.node_info().rails, ids.remote);
    const bool was_up = path.up();
    if (rail != rails.end()) {
      path.follow(**rail, (*rail)->describe());
    }
    if (rail == rails.end() || remote == nullptr || remote->nid.net != path.local.nid.net) {
      path.remote.leaving = path.advertised;
      place = path.lanes != 0 ? std::next(place) : paths_.erase(place);
      continue;
    }
    path.remote = *remote;
    path.remote.up = remote->up || path.revived;
    path.advertised = true;
    if (was_up && !path.up() && path.tried) {
      path.health.on_failure(now);
      path.connects = false;
      path.last_failure.reset();
    } else if (!was_up && path.up()) {
      path.next_probe = now;
    }
    ++place;
  }
}

void PeerPaths::on_new_node_info() {
  distances_.doubt();
  for (auto& [ids, path] : paths_) {
    path.revived = false;
  }
}

Path& PeerPaths::ensure(const LocalRail& rail, std::uint16_t remote) {
  const auto [place, added] = paths_.try_emplace({rail.id, remote});
  Path& path = place->second;
  if (added) {
    path.follow(rail, rail.describe());
    const pmd::RailInfo* const known = find_rail(peer_.node_info().rails, remote);
    path.advertised = known != nullptr && known->nid.net == path.local.nid.net;
    if (path.advertised) {
      path.remote = *known;
    } else {
      path.remote.nid = {"?", path.local.nid.net};
    }
  }
  return path;
}

Path* PeerPaths::find(RailPair rails) {
  const auto found = paths_.find(rails);
  return found == paths_.end() ? nullptr : &found->second;
}

PeerPaths::Rails PeerPaths::survey() {
  Rails rails{rails_.visible(peer_.route()), {}, peer_.node_info().rails};
  rails.local.reserve(rails.rails.size());
  for (const LocalRail* const rail : rails.rails) {
    rails.local.push_back(rail->describe());
  }
  if (distances_.update(rails.rails, rails.local, rails.remote, peer_.route())) {
    partners_.clear();
  }
  return rails;
}

std::vector<PeerPaths::Places> PeerPaths::pairs_of(const Rails& rails) {
  std::vector<Places> pairs;
  for (std::size_t local = 0; local < rails.local.size(); ++local) {
    for (std::size_t remote = 0; remote < rails.remote.size(); ++remote) {
      if (rails.local[local].nid.net == rails.remote[remote].nid.net) {
        pairs.push_back({static_cast<std::uint16_t>(local), static_cast<std::uint16_t>(remote)});
      }
    }
  }
  return pairs;
}

Path PeerPaths::path_at(const Rails& rails, Places places) const {
  const pmd::RailInfo& local = rails.local[places.local];
  const pmd::RailInfo& remote = rails.remote[places.remote];
  if (const auto kept = paths_.find({local.id, remote.id}); kept != paths_.end()) {
    return kept->second;
  }
  Path path;
  path.remote = remote;
  path.advertised = true;
  path.follow(*rails.rails[places.local], local);
  return path;
}

std::vector<Path> PeerPaths::down() {
  const Rails rails = survey();
  std::vector<Path> down;
  for (const Places places : pairs_of(rails)) {
    if (!rails.local[places.local].up || !rails.remote[places.remote].up) {
      down.push_back(path_at(rails, places));
    }
  }
  return down;
}

PeerPaths::Plan PeerPaths::candidates(const Rails& rails, std::span<const Places> pairs,
                                      const LaneDemand& demand) const {
  Plan plan;
  plan.places.reserve(pairs.size());
  plan.candidates.reserve(pairs.size());
  for (const Places places : pairs) {
    const pmd::RailInfo& local = rails.local[places.local];
    const pmd::RailInfo& remote = rails.remote[places.remote];
    const auto distance = distances_.between(places.local, places.remote);
    if (!distance || !demand.filter.allow(local.nid, remote.nid)) {
      continue;
    }
    const RailPair ids{local.id, remote.id};
    const auto kept = paths_.find(ids);
    const Path* const path = kept != paths_.end() ? &kept->second : nullptr;
    const LocalRail& rail = *rails.rails[places.local];
    plan.places.push_back(places);
    Candidate& added =
        plan.candidates.emplace_back(ids, *distance,
                                     attributes_of(local, rail.position, rail.health, remote,
                                                   path != nullptr ? path->health : Health()));
    const bool up = local.up && (remote.up || (path != nullptr && path->revived));
    const bool refused = demand.refusals.contains(ids);
    // A pair that is down takes part as a failed one, so that the others keep their partners.
    added.attributes.failed |= !up || local.leaving || remote.leaving || refused;
    added.tried = refused || (path != nullptr && path->tried);
  }
  return plan;
}

/// The pairs that a session would use if all of them worked.
std::vector<PeerPaths::Places> PeerPaths::partners(const Rails& rails, const RailFilter& filter) {
  const bool shared = !filter.local && !filter.remote;
  if (shared && !partners_.empty()) {
    return partners_;
  }
  Plan plan = candidates(rails, pairs_of(rails), {.filter = filter});
  for (Candidate& pair : plan.candidates) {
    pair.attributes.failed = false;
  }
  const std::vector<Use> uses = plan_lanes(plan.candidates);
  std::vector<Places> chosen;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (uses[index] == Use::lane) {
      chosen.push_back(plan.places[index]);
    }
  }
  if (shared) {
    partners_ = chosen;
  }
  return chosen;
}

/// Makes sure that each pair which is to be dialled has a `Path`.
std::vector<RailPair> PeerPaths::keep(const Rails& rails, const Plan& plan,
                                      std::span<const Use> uses) {
  std::vector<RailPair> wanted;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (uses[index] != Use::lane) {
      continue;
    }
    if (Path path = path_at(rails, plan.places[index]); is_worth_dialling(path)) {
      wanted.push_back(plan.candidates[index].rails);
      paths_.try_emplace(wanted.back(), std::move(path));
    }
  }
  return wanted;
}

std::vector<RailPair> PeerPaths::wanted_first(const LaneDemand& demand, int numa_node,
                                              std::uint32_t turn) {
  const Rails rails = survey();
  const Plan plan = candidates(rails, partners(rails, demand.filter), demand);
  const auto uses = first_lanes(plan.candidates, numa_node, turn, demand.extra_standbys);
  return uses ? keep(rails, plan, *uses) : wanted(demand);
}

std::vector<RailPair> PeerPaths::wanted(const LaneDemand& demand) {
  const Rails rails = survey();
  Plan plan = candidates(rails, partners(rails, demand.filter), demand);
  // Each of a session's lanes has this asked twice as it opens, so the usual case is kept short.
  if (demand.gpus.empty() && std::ranges::none_of(plan.candidates, [](const Candidate& pair) {
        return pair.attributes.failed;
      })) {
    return keep(rails, plan, std::vector(plan.places.size(), Use::lane));
  }
  plan = candidates(rails, pairs_of(rails), demand);
  return keep(rails, plan, plan_lanes(plan.candidates, demand.gpus));
}

PathCost PeerPaths::best_between(const Gpus& gpus, LaneDemand demand) {
  demand.gpus = {gpus};
  PathCost best{.failed = true, .priority = UINT_MAX};
  for (const RailPair ids : wanted(demand)) {
    if (const Path& path = paths_.at(ids); path.up() && !demand.refusals.contains(ids)) {
      best = std::min(best, cost_of(path.config().attributes, {.gpus = gpus}));
    }
  }
  return best;
}

void PeerPaths::describe(NodeStatus::Peer& peer, bool untried) {
  std::map<RailPair, Path> listed = paths_;
  std::map<RailPair, Use> uses;
  for (const auto& [ids, path] : paths_) {
    uses[ids] = Use::lane;
  }
  if (untried) {
    const Rails rails = survey();
    const std::vector<Places> pairs = pairs_of(rails);
    for (const Places places : pairs) {
      if (Path path = path_at(rails, places);
          distances_.between(places.local, places.remote) || !path.up()) {
        listed.try_emplace({path.local.id, path.remote.id}, std::move(path));
      }
    }
    const Plan plan = candidates(rails, pairs, {});
    const std::vector<Use> planned = plan_lanes(plan.candidates);
    uses.clear();
    for (std::size_t index = 0; index < planned.size(); ++index) {
      uses[plan.candidates[index].rails] = planned[index];
    }
  }
  describe_paths(listed, uses, peer_.node_info().rails, peer);
}

}  // namespace railyard
