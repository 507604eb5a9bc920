#include "connect/session_plan.hpp"

#include <algorithm>

#include "connect/session_record.hpp"

namespace railyard {
namespace {

using namespace std::chrono_literals;

// An attempt between two separate fabrics takes seconds to fail, so other partners are tried
// sooner. The wait doubles each time, or a peer that is slow in a crowd would be dialled ever more.
constexpr Duration first_patience = 300ms;
// In a crowd, this node's own slow path is behind.
constexpr Duration patience_per_attempt = 2ms;
constexpr unsigned most_overdue_rounds = 5;
constexpr unsigned most_rounds_unopened = 2;
constexpr Duration keep_extra_standbys = 5s;

}  // namespace

PeerPaths& SessionPlan::paths() const { return record_.peer_state()->paths(); }

unsigned SessionPlan::width(RailPair rails) const {
  return paths().find(rails)->width(busy_.contains(rails));
}

std::vector<RailPair> SessionPlan::wanted(std::list<ConnectAttempt>& attempts, bool opened) {
  plan_around_overdue(attempts, opened);
  if (context_.loop.now() >= extra_standbys_until_) {
    extra_standbys_until_ = no_deadline;
    demand_.extra_standbys = 0;
  }
  return spread_ || searching_
             ? paths().wanted(demand_)
             : paths().wanted_first(demand_, record_.worker().host()->numa_node(), record_.turn());
}

Deadline SessionPlan::next_change(const std::list<ConnectAttempt>& attempts, bool opened) const {
  Deadline next = extra_standbys_until_;
  for (const ConnectAttempt& attempt : attempts) {
    next = std::min(next, overdue_at(attempt, opened));
  }
  return next;
}

void SessionPlan::spread() {
  if (!std::exchange(spread_, true)) {
    overdue_rounds_ = 0;
  }
}

/// They grow slowly, since a peer that computes for minutes is silent on every lane too.
void SessionPlan::add_standbys(Duration silence) {
  const unsigned count = silence < 1s ? 2 : 6;
  demand_.extra_standbys = std::max(demand_.extra_standbys, count);
  extra_standbys_until_ = context_.loop.now() + keep_extra_standbys;
}

void SessionPlan::narrow() {
  spread_ = searching_ = false;
  overdue_rounds_ = 0;
  extra_standbys_until_ = no_deadline;
  demand_.extra_standbys = 0;
  busy_.clear();
}

PathCost SessionPlan::best_between(const Gpus& gpus) const {
  return paths().best_between(gpus, demand_);
}

/// When the session should stop counting on an attempt, and try other rails beside it.
Deadline SessionPlan::overdue_at(const ConnectAttempt& attempt, bool opened) const {
  const Path* const path = paths().find(attempt.rails);
  const bool counts_on_it = path != nullptr && !attempt.lane && !attempt.reached_host &&
                            !path->health.broken() && path->reached_at < attempt.begun &&
                            !demand_.refusals.contains(attempt.rails);
  const unsigned most_rounds = opened ? most_overdue_rounds : most_rounds_unopened;
  return counts_on_it && attempt.ticket.lane_index == 0 && overdue_rounds_ < most_rounds
             ? attempt.begun + first_patience * (1U << overdue_rounds_) +
                   patience_per_attempt * context_.attempts.use_count()
             : no_deadline;
}

void SessionPlan::plan_around_overdue(std::list<ConnectAttempt>& attempts, bool opened) {
  bool overdue = false;
  bool awaited = false;
  for (ConnectAttempt& attempt : attempts) {
    // The attempts that began together are judged together.
    if (const Deadline due = overdue_at(attempt, opened);
        due > context_.loop.now() + first_patience / 8) {
      awaited = awaited || due != no_deadline;
    } else if (attempt.in_driver && attempt.in_driver->has_reached_host()) {
      attempt.reached_host = true;
    } else {
      demand_.refusals.try_emplace(attempt.rails);
      overdue = true;
    }
  }
  overdue_rounds_ += overdue ? 1 : 0;
  searching_ = searching_ ? awaited || !opened : overdue;
}

}  // namespace railyard
