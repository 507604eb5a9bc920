#include "rails/plan.hpp"

#include <algorithm>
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

}  // namespace

std::vector<Use> plan_lanes(std::span<const Candidate> candidates, std::span<const Gpus> gpus) {
  const auto best = std::ranges::min_element(
      candidates, {}, [](const Candidate& pair) { return cost_of(pair.attributes, {}); });
  if (best != candidates.end() && best->attributes.type == NetType::shm &&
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

}  // namespace railyard
