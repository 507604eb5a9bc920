#include "stream/lane_set.hpp"

#include <algorithm>

namespace railyard {
namespace {

// Answers and other small frames must not wait for room behind bulk data.
constexpr std::size_t least_bulk = 4 * kib;

/// A lane that has yet to be proven may lead nowhere, so it comes after every lane that works.
using Rank = std::pair<bool, PathCost>;

Rank rank_of(const LaneState& lane, const Placement& buffers) {
  return {lane.state != LaneState::State::working, cost_of(lane.config.attributes, buffers)};
}

/// How many nanoseconds `lane` would take to send its backlog and `size` bytes more.
double finishing_time(const LaneState& lane, std::size_t size, double best_rate) {
  // A lane that gets little looks slow, and so gets less. The benefit of the doubt stops that, and
  // is worth at most 2 ms.
  constexpr double doubt = 1.0 / 16;
  constexpr double most_doubt = 2e6;
  const double rate = lane.stats.rate() != 0 ? lane.stats.rate() : best_rate;
  const auto bytes = static_cast<double>(lane.stats.in_flight() + size);
  return std::max(bytes / (rate + doubt * best_rate), bytes / rate - most_doubt);
}

}  // namespace

LaneState* LaneSet::find(std::uint64_t id) const {
  const auto found = std::ranges::find(lanes_, id, &LaneState::id);
  return found == lanes_.end() ? nullptr : found->get();
}

LaneState& LaneSet::add(std::unique_ptr<LaneState> lane, std::uint32_t turn) {
  turn_ = turn;
  const auto place = std::ranges::upper_bound(lanes_, lane->place, {}, &LaneState::place);
  return **lanes_.insert(place, std::move(lane));
}

void LaneSet::remove(LaneState& lane) {
  lanes_.erase(std::ranges::find(lanes_, &lane, &std::unique_ptr<LaneState>::get));
  elect();
}

void LaneSet::elect() {
  primary_ = nullptr;
  differ_in_position_ = false;
  std::optional<Rank> best;
  unsigned equals = 0;
  for (const auto& lane : lanes_) {
    differ_in_position_ =
        differ_in_position_ || lane->config.attributes.local.numa_distances !=
                                   lanes_[0]->config.attributes.local.numa_distances;
    if (const Rank rank = rank_of(*lane, home_); lane->usable() && (!best || rank <= *best)) {
      equals = rank == best ? equals + 1 : 1;
      best = rank;
    }
  }
  unsigned place = 0;
  for (const auto& lane : lanes_) {
    if (lane->usable() && rank_of(*lane, home_) == best && place++ == turn_ % equals) {
      primary_ = lane.get();
    }
  }
}

LaneSet::Choice LaneSet::for_slice(std::size_t size, const Placement& buffers) {
  const std::size_t backlog = primary_ != nullptr ? primary_->stats.in_flight() : 0;
  has_bulk_ = has_bulk_ || backlog + size >= keeping_up || buffers.gpus != Gpus{};
  if (lanes_.size() == 1 || primary_ == nullptr) {
    return {primary_ != nullptr && primary_->is_congested() ? nullptr : primary_, 1};
  }
  Rank best = rank_of(*primary_, buffers);
  double best_rate = 0;
  for (const auto& lane : lanes_) {
    if (const Rank rank = rank_of(*lane, buffers); lane->usable() && rank <= best) {
      best_rate = std::max(rank == best ? best_rate : 0, lane->stats.rate());
      best = rank;
    }
  }
  Choice choice;
  double soonest = 0;
  for (const auto& lane : lanes_) {
    if (!lane->usable() || rank_of(*lane, buffers) != best) {
      continue;
    }
    ++choice.equals;
    if (lane->is_congested()) {
      continue;
    }
    // A small amount gains nothing from a second lane.
    if (lane.get() == primary_ && lane->stats.in_flight() + size < keeping_up) {
      return {primary_, 1};
    }
    const double time = finishing_time(*lane, size, best_rate != 0 ? best_rate : 1);
    if (choice.lane == nullptr || time < soonest) {
      choice.lane = lane.get();
      soonest = time;
    }
  }
  const bool waits = choice.lane == nullptr ||
                     (choice.equals > 1 && size >= least_bulk && choice.lane->stats.is_full());
  return waits ? Choice{} : choice;
}

}  // namespace railyard
