#include "session/paths.hpp"

#include <algorithm>

namespace railyard {
namespace {

// Answers and other small frames must not wait for room behind bulk data.
constexpr std::size_t least_bulk = 4 * kib;

using Rank = std::pair<Merit, bool>;

Rank rank_of(const Path& path, const Placement& buffers) {
  return {merit_of(path.orders.standing, buffers), path.state != Path::State::working};
}

/// In nanoseconds, how long `path` would take over its backlog and `size` more.
double finishing_time(const Path& path, std::size_t size, double best_rate) {
  // A lane that gets little looks slow, and so gets less. The benefit of the doubt stops that, and
  // is worth at most 2 ms.
  constexpr double doubt = 1.0 / 16;
  constexpr double most_doubt = 2e6;
  const double rate = path.gauge.rate() != 0 ? path.gauge.rate() : best_rate;
  const auto bytes = static_cast<double>(path.gauge.in_flight() + size);
  return std::max(bytes / (rate + doubt * best_rate), bytes / rate - most_doubt);
}

}  // namespace

Path* Paths::find(std::uint64_t id) const {
  const auto found = std::ranges::find(paths_, id, &Path::id);
  return found == paths_.end() ? nullptr : found->get();
}

Path& Paths::add(std::unique_ptr<Path> path, std::uint32_t turn) {
  turn_ = turn;
  const auto place = std::ranges::upper_bound(paths_, path->order, {}, &Path::order);
  return **paths_.insert(place, std::move(path));
}

std::unique_ptr<Path> Paths::remove(Path& path) {
  const auto place = std::ranges::find(paths_, &path, &std::unique_ptr<Path>::get);
  std::unique_ptr<Path> removed = std::move(*place);
  paths_.erase(place);
  elect();
  return removed;
}

void Paths::elect() {
  primary_ = nullptr;
  differ_in_position_ = false;
  std::optional<Rank> best;
  unsigned equals = 0;
  for (const auto& path : paths_) {
    differ_in_position_ =
        differ_in_position_ || path->orders.standing.local.numa_distances !=
                                   paths_[0]->orders.standing.local.numa_distances;
    if (const Rank rank = rank_of(*path, home_); path->usable() && (!best || rank <= *best)) {
      equals = rank == best ? equals + 1 : 1;
      best = rank;
    }
  }
  unsigned place = 0;
  for (const auto& path : paths_) {
    if (path->usable() && rank_of(*path, home_) == best && place++ == turn_ % equals) {
      primary_ = path.get();
    }
  }
  const bool plain = primary_ != nullptr && primary_->trailer_size == 0 && !primary_->congestion;
  plain_primary_ = plain ? primary_ : nullptr;
}

Paths::Choice Paths::for_slice(std::size_t size, const Placement& buffers) const {
  if (paths_.size() == 1 || primary_ == nullptr) {
    return {primary_ != nullptr && primary_->is_congested() ? nullptr : primary_, 1};
  }
  Rank best = rank_of(*primary_, buffers);
  double best_rate = 0;
  for (const auto& path : paths_) {
    if (const Rank rank = rank_of(*path, buffers); path->usable() && rank <= best) {
      best_rate = std::max(rank == best ? best_rate : 0, path->gauge.rate());
      best = rank;
    }
  }
  Choice choice;
  double soonest = 0;
  for (const auto& path : paths_) {
    if (!path->usable() || rank_of(*path, buffers) != best) {
      continue;
    }
    ++choice.equals;
    if (path->is_congested()) {
      continue;
    }
    // What is small gains nothing from a second lane.
    if (path.get() == primary_ && path->gauge.in_flight() + size < keeping_up) {
      return {primary_, 1};
    }
    const double time = finishing_time(*path, size, best_rate != 0 ? best_rate : 1);
    if (choice.path == nullptr || time < soonest) {
      choice.path = path.get();
      soonest = time;
    }
  }
  const bool waits = choice.path == nullptr ||
                     (choice.equals > 1 && size >= least_bulk && choice.path->gauge.is_full());
  return waits ? Choice{} : choice;
}

}  // namespace railyard
