#pragma once

#include <cstdint>

#include <railyard/session.hpp>

#include "base/immovable.hpp"
#include "perf/histogram.hpp"
#include "perf/plan.hpp"
#include "perf/sender.hpp"

namespace railyard::perf {

/// How long a peer that is alive may leave a test without progress.
inline constexpr Duration progress_timeout = std::chrono::minutes(2);

/// Paces a sender up to a limit, and times it. Call `step` between polls while it is `active`.
/// It belongs to the session's worker, and must outlive its operations.
class Run : Immovable {
 public:
  Run(const Plan& plan, Session session, Sender& sender);

  /// Only while it is not active and has not failed.
  void start(const Limit& limit);
  void step();
  /// Issues no more, as if the limit had been reached.
  void stop() { last_ = sender_.issued(); }
  /// Starts the next round at once, and then times the last.
  void on_pong() {
    ++pongs_;
    if (active_) {
      issue();
      sample();
    }
  }
  /// When `step` is next due, if nothing arrives.
  [[nodiscard]] Deadline next_step() const { return sampled_at_ + std::chrono::seconds(1); }
  void abort(const Error& error);

  [[nodiscard]] bool active() const { return active_; }
  [[nodiscard]] const Status& status() const { return status_; }
  [[nodiscard]] const RunTotals& totals() const { return totals_; }
  /// For `lat`: each round's nanoseconds.
  [[nodiscard]] const Histogram& rounds() const { return rounds_; }
  [[nodiscard]] const Histogram& submit_times() const { return sender_.submit_times(); }

 private:
  enum class Flush : std::uint8_t { due, sent, done };

  [[nodiscard]] std::uint64_t progress() const {
    return plan_.ping_pong() ? pongs_ : sender_.completed();
  }
  void issue();
  void sample();
  void finish();

  Plan plan_;
  Session session_;
  Sender& sender_;
  std::uint64_t batch_;
  std::uint32_t steps_per_sample_;
  std::uint32_t unsampled_steps_ = 0;
  std::uint64_t pongs_ = 0;

  bool active_ = false;
  Flush flush_ = Flush::due;
  std::uint64_t first_ = 0;  ///< `sender_.issued()` at the start
  std::uint64_t last_ = 0;   ///< and at the end
  Duration time_limit_{};
  Clock::time_point started_;
  Clock::time_point sampled_at_;
  std::uint64_t sampled_ = 0;
  std::uint16_t idle_steps_ = 0;

  Status status_;
  RunTotals totals_;
  Histogram rounds_;
};

}  // namespace railyard::perf
