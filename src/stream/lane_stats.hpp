#pragma once

#include <cstdint>

#include <railyard/types.hpp>

#include "base/units.hpp"
#include "stream/wire.hpp"

namespace railyard {

/// What is on its way over one lane, how fast that goes, and how long a silence is too long.
///
/// Sending takes no time stamp, since the application may send long after its last poll. `stamp`
/// starts the clocks at the next one.
class LaneStats {
 public:
  static constexpr Duration least_timeout = std::chrono::milliseconds(5);

  /// Returns a serial number: the order of what was sent on this lane.
  std::uint32_t on_sent(std::size_t bytes) {
    largest_ = std::max(largest_, bytes);
    return on_short_sent(bytes);
  }
  /// Acts as `on_sent` for a frame that is too short to bear on the timeout.
  std::uint32_t on_short_sent(std::size_t bytes) {
    in_flight_ += bytes;
    ++items_;
    return ++serial_;
  }
  /// Uses up a serial number, so that later probes differ from earlier ones.
  std::uint32_t take_serial() { return ++serial_; }
  void on_arrived(std::uint32_t serial, std::size_t bytes, Deadline now);
  /// Stops waiting for something that will not arrive, or no longer matters.
  void on_written_off(std::uint32_t serial, std::size_t bytes);

  /// The lane is to be probed. The wait begins even if it has no room for the probe.
  void on_probe();
  void on_answer(Deadline now);
  /// Any frame proves life, but only once all that was ahead of the probe has arrived: until then
  /// the lane may work in one direction only.
  void on_heard(Deadline now) {
    if (probing_ && ahead_of_probe_ == 0 && !needs_answer_) [[unlikely]] {
      end_probe(now);
    }
  }
  /// Makes the probe's answer the only frame that ends the wait.
  void demand_answer() { needs_answer_ = true; }

  void stamp(Deadline now) {
    if (since_ == unstamped && waiting()) {
      since_ = now;
      was_idle_ = true;
    }
    if (in_flight_ < bulk_in_flight) {
      busy_since_ = unstamped;
    } else if (busy_since_ == unstamped) {
      busy_since_ = now;
    }
  }
  /// The lane answers after traffic has left it.
  void on_false_alarm(Deadline now);
  /// Runs each second. It forgets false alarms, and lets a lane that was found slow try again.
  void age();

  [[nodiscard]] std::size_t in_flight() const { return in_flight_; }
  [[nodiscard]] std::uint32_t serial() const { return serial_; }
  [[nodiscard]] bool empty() const { return items_ == 0; }
  [[nodiscard]] bool probing() const { return probing_; }
  [[nodiscard]] bool waiting() const { return items_ != 0 || probing_; }
  /// Once stamped: when the lane last showed progress, or was given something to show it with.
  [[nodiscard]] Deadline silent_since() const { return since_; }
  [[nodiscard]] Deadline last_progress() const { return last_progress_; }
  [[nodiscard]] Duration timeout() const;
  /// Whether the lane has work for a round trip and a timeout. More would only delay a replay.
  [[nodiscard]] bool is_full() const;
  /// Whether its progress has lately come far more slowly than its round trip explains.
  [[nodiscard]] bool is_delayed() const {
    return mean_gap_ + 4 * gap_deviation_ > least_round_trip_ + 4 * least_timeout;
  }
  /// The lane's rate in bytes per nanosecond, or 0 if it has not been measured.
  [[nodiscard]] double rate() const { return rate_; }
  /// Whether it has moved so much, so fast, that the limit of one flow may be holding it back.
  [[nodiscard]] bool has_been_busy() const { return fast_bytes_ >= 16 * mib; }

 private:
  static constexpr Deadline unstamped{};
  /// With less than this on its way, a lane shows its round trip and not its rate.
  static constexpr std::size_t bulk_in_flight = 16 * kib;

  bool remove(std::uint32_t serial, std::size_t bytes);
  void end_probe(Deadline now);
  void on_progress(Deadline now);
  void measure_rate(std::size_t bytes, Deadline now);

  std::size_t in_flight_ = 0;
  std::size_t largest_ = 0;  ///< since the lane was last empty
  unsigned items_ = 0;
  std::uint32_t serial_ = 0;

  bool probing_ = false;
  bool needs_answer_ = false;
  std::uint32_t probe_serial_ = 0;  ///< of the last item before the oldest unanswered probe
  unsigned ahead_of_probe_ = 0;

  // A wait between signs of progress is a round trip on an empty lane, and less on a full one.
  Deadline since_ = unstamped;
  Duration mean_gap_{};
  Duration gap_deviation_{};
  Duration patience_{};
  Deadline last_progress_{};
  bool was_idle_ = true;  ///< at `since_`, so the next gap is a round trip
  Duration least_round_trip_{};

  double rate_ = 0;
  bool rate_is_fresh_ = false;
  Deadline busy_since_ = unstamped;
  Duration busy_for_{};
  std::size_t busy_bytes_ = 0;
  std::uint64_t fast_bytes_ = 0;
};

}  // namespace railyard
