#include "rails/plan.hpp"

#include <algorithm>
#include <bitset>
#include <map>
#include <queue>
#include <set>
#include <tuple>

namespace railyard {
namespace {

/// What the lanes chosen so far serve. Each rail should reach each NUMA node of the other side, or
/// a transfer between two NUMA nodes could not use all of their NICs.
class Coverage {
 public:
  void add(const Candidate& pair) {
    ++local_[local_reach(pair)];
    ++remote_[remote_reach(pair)];
    types_.insert(pair.attributes.type);
  }
  [[nodiscard]] bool has(NetType type) const { return types_.contains(type); }
  [[nodiscard]] bool lacks(const Candidate& pair) const {
    return !local_.contains(local_reach(pair)) || !remote_.contains(remote_reach(pair));
  }
  [[nodiscard]] unsigned load(const Candidate& pair) const {
    return count(local_, local_reach(pair)) + count(remote_, remote_reach(pair));
  }

 private:
  using Reach = std::pair<std::uint16_t, int>;  ///< a rail, and a NUMA node of the other side
  using Counts = std::map<Reach, unsigned>;

  static Reach local_reach(const Candidate& pair) {
    return {pair.rails.local, pair.attributes.peer_numa_node};
  }
  static Reach remote_reach(const Candidate& pair) {
    return {pair.rails.remote, pair.attributes.local.numa_node};
  }
  static unsigned count(const Counts& counts, const Reach& reach) {
    const auto found = counts.find(reach);
    return found == counts.end() ? 0 : found->second;
  }

  Counts local_;
  Counts remote_;
  std::set<NetType> types_;
};

enum class Failures : bool { ignored, heeded };

/// Turns redundant pairs into lanes, nearest and least loaded first, while any adds something.
void extend_coverage(Coverage& coverage, std::span<const Candidate> candidates, std::span<Use> uses,
                     Failures failures) {
  using Order = std::tuple<unsigned, unsigned, unsigned, std::size_t>;
  const auto order_of = [&](std::size_t index) {
    const Candidate& pair = candidates[index];
    return Order(pair.distance, pair.attributes.priority, coverage.load(pair), index);
  };
  std::priority_queue<Order, std::vector<Order>, std::greater<>> queue;
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    if (uses[index] == Use::redundant && coverage.lacks(candidates[index])) {
      queue.push(order_of(index));
    }
  }
  // Loads only grow, so the first is the best once its place is up to date.
  while (!queue.empty()) {
    const Order known = queue.top();
    queue.pop();
    const std::size_t index = std::get<std::size_t>(known);
    if (!coverage.lacks(candidates[index])) {
      continue;
    }
    if (const Order now = order_of(index); now != known) {
      queue.push(now);
      continue;
    }
    uses[index] = Use::lane;
    if (failures == Failures::ignored || !candidates[index].attributes.failed) {
      coverage.add(candidates[index]);
    }
  }
}

/// Joins the rails nearest to one GPU with those nearest to the other.
void join_gpus(const Gpus& gpus, std::span<const Candidate> candidates, std::span<Use> uses,
               Failures failures) {
  const auto rank = [&](std::size_t index) {
    const PathCost cost = cost_of(candidates[index].attributes, {.gpus = gpus});
    return std::tuple(uses[index] == Use::detour, failures == Failures::heeded && cost.failed,
                      cost.priority, cost.type, cost.gpu_distance, cost.peer_gpu_distance);
  };
  std::vector<std::size_t> nearest;
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    if (!nearest.empty() && rank(index) < rank(nearest.front())) {
      nearest.clear();
    }
    if (nearest.empty() || rank(index) == rank(nearest.front())) {
      nearest.push_back(index);
    }
  }
  Coverage coverage;
  std::vector<Candidate> pairs;
  std::vector<Use> their_uses;
  for (const std::size_t index : nearest) {
    pairs.push_back(candidates[index]);
    their_uses.push_back(uses[index]);
    if (uses[index] == Use::lane) {
      coverage.add(candidates[index]);
    }
  }
  extend_coverage(coverage, pairs, their_uses, Failures::ignored);
  for (std::size_t place = 0; place < nearest.size(); ++place) {
    uses[nearest[place]] = their_uses[place];
  }
}

std::vector<Use> mark_detours(std::span<const Candidate> candidates) {
  std::map<std::uint16_t, unsigned> local;
  std::map<std::uint16_t, unsigned> remote;
  const auto note = [](auto& nearest, std::uint16_t rail, unsigned distance) {
    unsigned& known = nearest.try_emplace(rail, distance).first->second;
    known = std::min(known, distance);
  };
  for (const Candidate& pair : candidates) {
    note(local, pair.rails.local, pair.distance);
    note(remote, pair.rails.remote, pair.distance);
  }
  std::vector<Use> uses;
  for (const Candidate& pair : candidates) {
    const bool detour =
        pair.distance > std::max(local[pair.rails.local], remote[pair.rails.remote]);
    uses.push_back(detour ? Use::detour : Use::redundant);
  }
  return uses;
}

/// Sorts the pairs from the best, as if all were well. Sessions take turns at the best ones, two by
/// two, since a worker then takes turns between a session's two lanes.
std::vector<std::size_t> in_order_of_choice(std::span<const Candidate> pairs, int numa_node,
                                            std::uint32_t turn) {
  std::vector<std::pair<PathCost, std::size_t>> ranked;
  for (const Candidate& pair : pairs) {
    PathCost cost = cost_of(pair.attributes, {.numa_node = numa_node});
    cost.failed = cost.degraded = false;
    ranked.emplace_back(cost, ranked.size());
  }
  std::ranges::sort(ranked);
  std::vector<std::size_t> order;
  std::ptrdiff_t equals = 0;
  for (const auto& [cost, index] : ranked) {
    order.push_back(index);
    equals += cost == ranked.front().first ? 1 : 0;
  }
  if (equals != 0) {
    std::rotate(order.begin(), order.begin() + (turn - turn % 2) % equals, order.begin() + equals);
  }
  return order;
}

/// What could fail for both pairs at once: the local rail, the peer's, or the whole fabric.
std::bitset<3> shared_by(const Candidate& one, const Candidate& other) {
  return std::bitset<3>()
      .set(0, one.rails.local == other.rails.local)
      .set(1, one.rails.remote == other.rails.remote)
      .set(2, one.attributes.type == other.attributes.type);
}

auto preference_of(const Candidate& pair) {
  return std::pair(pair.attributes.priority, pair.attributes.type);
}

}  // namespace

std::vector<Use> plan_lanes(std::span<const Candidate> candidates, std::span<const Gpus> gpus) {
  const auto best = std::ranges::min_element(
      candidates, {}, [](const Candidate& pair) { return cost_of(pair.attributes, {}); });
  if (best != candidates.end() && traits_of(best->attributes.type).same_host &&
      !best->attributes.failed) {
    std::vector uses(candidates.size(), Use::not_needed);
    uses[static_cast<std::size_t>(best - candidates.begin())] = Use::lane;
    return uses;
  }

  // The first pass plans as if all pairs worked, so that a failure does not shuffle the partners of
  // the others.
  std::vector<Use> uses = mark_detours(candidates);
  Coverage ideal;
  extend_coverage(ideal, candidates, uses, Failures::ignored);
  for (const Gpus& ends : gpus) {
    join_gpus(ends, candidates, uses, Failures::ignored);
  }
  Coverage working;
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    if (uses[index] == Use::lane && !candidates[index].attributes.failed) {
      working.add(candidates[index]);
    }
  }
  extend_coverage(working, candidates, uses, Failures::heeded);

  // Detours are for when a driver has nothing else left.
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    if (uses[index] == Use::detour && !working.has(candidates[index].attributes.type)) {
      uses[index] = Use::redundant;
    }
  }
  extend_coverage(working, candidates, uses, Failures::heeded);
  for (const Gpus& ends : gpus) {
    join_gpus(ends, candidates, uses, Failures::heeded);
  }
  return uses;
}

std::optional<std::vector<Use>> first_lanes(std::span<const Candidate> partners, int numa_node,
                                            std::uint32_t turn, unsigned extra) {
  const std::vector<std::size_t> order = in_order_of_choice(partners, numa_node, turn);
  std::vector uses(partners.size(), Use::redundant);
  std::vector<std::size_t> well;
  for (const std::size_t index : order) {
    if (const Candidate& pair = partners[index];
        !pair.attributes.failed && !pair.attributes.degraded) {
      well.push_back(index);
    } else if (pair.tried) {
      uses[index] = Use::lane;
    }
  }
  // Stand-ins and detours come before a slower driver.
  if (well.size() < 2 || preference_of(partners[well[0]]) != preference_of(partners[order[0]])) {
    return std::nullopt;
  }
  const Candidate& first = partners[well[0]];
  const auto others = std::span(well).subspan(1);
  const std::size_t second = std::ranges::min(others, {}, [&](std::size_t index) {
    return std::pair(preference_of(partners[index]), shared_by(first, partners[index]).count());
  });
  const auto risks_left = [&](std::size_t index) {
    return (shared_by(first, partners[second]) & shared_by(first, partners[index])).count();
  };
  const std::size_t third = std::ranges::min(others, {}, risks_left);
  uses[well[0]] = uses[second] = Use::lane;
  if (risks_left(third) < risks_left(second)) {
    uses[third] = Use::lane;
  }
  for (const std::size_t index : others) {
    if (extra != 0 && std::exchange(uses[index], Use::lane) != Use::lane) {
      --extra;
    }
  }
  return uses;
}

}  // namespace railyard
