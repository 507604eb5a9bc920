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

  /// `active` is whether there has been traffic since the last call. Timers alone must not count,
  /// or each housekeeping tick would buy a spell of spinning.
  IdleStep next(bool active, Deadline now) {
    if (active || policy_ == IdlePolicy::spin) {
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
  Deadline last_active_{};
};

}  // namespace railyard
