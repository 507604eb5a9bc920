#pragma once

#include <cstdint>

#include <railyard/types.hpp>

namespace railyard {

/// How well a rail, or a pair of rails, has worked lately. It reads no clock.
class Health {
 public:
  static constexpr unsigned full = 1000;
  /// How often to probe what works again but is not yet trusted. Quicker answers count once.
  static constexpr Duration probe_interval = std::chrono::milliseconds(25);

  [[nodiscard]] unsigned score() const { return score_; }
  /// Whether it has not answered since it last failed.
  [[nodiscard]] bool broken() const { return broken_; }
  /// Whether it has failed so often that it stays the last resort until its score is full.
  [[nodiscard]] bool damped() const { return flaps_ >= flaps_before_damping && degraded_; }
  [[nodiscard]] bool failed() const { return broken_ || damped(); }
  /// True from when the score falls below 700 until it is full again.
  [[nodiscard]] bool degraded() const { return degraded_; }

  /// Further failures before an answer are the same outage, and cost less.
  void on_failure(Deadline now);
  void on_answer(Deadline now);
  void force(unsigned score);

  /// How long to wait after a probe that is made now, while it is broken.
  [[nodiscard]] Duration next_wait(Deadline now, std::uint64_t random);

 private:
  static constexpr unsigned flaps_before_damping = 3;

  void set_score(unsigned score);

  unsigned score_ = full;
  bool broken_ = false;
  bool degraded_ = false;
  bool has_worked_ = false;
  unsigned flaps_ = 0;
  unsigned probes_ = 0;
  Deadline changed_at_{};  ///< when it last broke or came back
  Deadline credited_at_{};
};

}  // namespace railyard
