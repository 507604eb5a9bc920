#pragma once

#include <cstdint>

#include <railyard/types.hpp>

namespace railyard {

enum class IdlePolicy : std::uint8_t { adaptive, spin };
enum class IdleStep : std::uint8_t { spin, yield, sleep };

/// Decides what a worker does between two polls.
class Idler {
 public:
  /// Long past any round trip: by now the peer may be waiting for this very core.
  static constexpr Duration yield_after = std::chrono::microseconds(200);
  static constexpr Duration sleep_after = std::chrono::milliseconds(50);

  explicit Idler(IdlePolicy policy) : policy_(policy) {}

  /// `activity` is any count that moves with traffic. Timers alone must not move it, or each
  /// housekeeping tick would buy a spell of spinning.
  IdleStep next(std::uint64_t activity, Deadline now) {
    if (activity != activity_ || policy_ == IdlePolicy::spin) {
      activity_ = activity;
      last_active_ = now;
      return IdleStep::spin;
    }
    if (now < last_active_ + yield_after) {
      return IdleStep::spin;
    }
    return now < last_active_ + sleep_after ? IdleStep::yield : IdleStep::sleep;
  }

 private:
  IdlePolicy policy_;
  std::uint64_t activity_ = 0;
  Deadline last_active_{};
};

}  // namespace railyard
