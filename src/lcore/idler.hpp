#pragma once

#include <algorithm>
#include <cstdint>

#include <railyard/types.hpp>

namespace railyard {

enum class IdlePolicy : std::uint8_t { adaptive, spin };
enum class IdleStep : std::uint8_t { spin, yield, sleep };

/// Decides what a worker does between two polls. An adaptive worker earns its time awake by being
/// busy: a lone call costs it a millisecond, while steady traffic rides out a long pause.
class Idler {
 public:
  /// Long past any round trip: by now the peer may be waiting for this very core.
  static constexpr Duration yield_after = std::chrono::microseconds(200);
  static constexpr Duration least_awake = std::chrono::milliseconds(1);
  static constexpr Duration most_awake = std::chrono::milliseconds(50);

  explicit Idler(IdlePolicy policy) : policy_(policy) {}

  /// A thread with no CPU of its own yields at once, since those that it serves may need this one.
  void set_shares_cpu(bool shares) { spins_for_ = shares ? Duration{} : yield_after; }
  [[nodiscard]] Deadline last_active() const { return last_active_; }

  /// `active` is whether there has been traffic since the last call. Timers alone must not count,
  /// or each housekeeping tick would buy a spell of spinning.
  IdleStep next(bool active, Deadline now) {
    if (active || policy_ == IdlePolicy::spin) {
      const Duration earned = quiet_ < least_awake ? now - last_active_ : -quiet_;
      awake_ = std::clamp(awake_ + earned, least_awake, most_awake);
      last_active_ = now;
      quiet_ = {};
      return IdleStep::spin;
    }
    quiet_ = now - last_active_;
    if (quiet_ < spins_for_) {
      return IdleStep::spin;
    }
    return quiet_ < awake_ ? IdleStep::yield : IdleStep::sleep;
  }

 private:
  IdlePolicy policy_;
  Duration spins_for_ = yield_after;
  Duration awake_ = least_awake;
  Duration quiet_ = most_awake;  ///< how long the worker has found nothing to do
  Deadline last_active_{};
};

}  // namespace railyard
