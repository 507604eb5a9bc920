#include "rails/health.hpp"

#include <algorithm>

#include "base/backoff.hpp"

namespace railyard {
namespace {

using namespace std::chrono_literals;

constexpr unsigned cost_of_failure = 400;
constexpr unsigned cost_of_failed_probe = 100;
constexpr unsigned gain_of_answer = 50;
constexpr unsigned degraded_below = 700;
// A path flaps if it fails again within this time of coming back. Proving a cut takes up to 2 s.
constexpr Duration steady_after = 3s;
constexpr unsigned most_halvings = 4;

constexpr Duration least_probe_wait = 10ms;
constexpr Duration most_probe_wait = 500ms;
// After this long, a path that has never worked, such as to a peer's docker0, is probed rarely.
constexpr Duration hopeless_after = 1min;
constexpr Duration hopeless_probe_wait = 30s;

}  // namespace

void Health::set_score(unsigned score) {
  score_ = std::min(score, full);
  degraded_ = score_ < (degraded_ ? full : degraded_below);
}

void Health::on_failure(Deadline now) {
  set_score(score_ - std::min(score_, broken_ ? cost_of_failed_probe : cost_of_failure));
  if (!broken_) {
    flaps_ = changed_at_ != Deadline{} && now - changed_at_ < steady_after ? flaps_ + 1 : 0;
    broken_ = true;
    probes_ = 0;
    changed_at_ = now;
  }
}

void Health::on_answer(Deadline now) {
  has_worked_ = true;
  if (broken_) {
    broken_ = false;
    changed_at_ = now;
  } else if (now - credited_at_ < probe_interval / 2) {
    return;
  }
  credited_at_ = now;
  const unsigned halvings = flaps_ + 1 - std::min(flaps_ + 1, flaps_before_damping);
  set_score(score_ + (gain_of_answer >> std::min(halvings, most_halvings)));
}

void Health::force(unsigned score) {
  flaps_ = 0;
  degraded_ = false;
  set_score(score);
}

Duration Health::next_wait(Deadline now, std::uint64_t random) {
  const bool hopeless = !has_worked_ && now - changed_at_ > hopeless_after;
  return backoff(++probes_, least_probe_wait, hopeless ? hopeless_probe_wait : most_probe_wait,
                 random);
}

}  // namespace railyard
