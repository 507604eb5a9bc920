#include "stream/lane_stats.hpp"

#include <algorithm>

namespace railyard {
namespace {

using namespace std::chrono_literals;

// The timeout until the round trip, or with bulk data the rate, has been measured.
constexpr Duration first_timeout = 100ms;
constexpr Duration longest_timeout = 2s;
constexpr Duration rate_sample_time = 2ms;
constexpr std::size_t least_backlog = 256 * kib;
// 400 Mbit/s. Below this a path is congested rather than capped, and more flows would only harm.
constexpr double fast_rate = 0.05;

}  // namespace

/// Says whether the item's arrival is progress. One that overtakes an unanswered probe is not,
/// since the way back may be cut.
bool LaneStats::remove(std::uint32_t serial, std::size_t bytes) {
  in_flight_ -= bytes;
  const bool ahead = probing_ && !wire::before(probe_serial_, serial);
  ahead_of_probe_ -= ahead ? 1 : 0;
  if (--items_ == 0) {
    largest_ = 0;
    busy_since_ = unstamped;
  }
  return ahead || !probing_;
}

void LaneStats::on_arrived(std::uint32_t serial, std::size_t bytes, Deadline now) {
  measure_rate(bytes, now);
  if (remove(serial, bytes)) {
    on_progress(now);
  }
}

void LaneStats::on_written_off(std::uint32_t serial, std::size_t bytes) {
  remove(serial, bytes);
  since_ = waiting() ? since_ : unstamped;
}

void LaneStats::on_probe() {
  if (!std::exchange(probing_, true)) {
    probe_serial_ = serial_;
    ahead_of_probe_ = items_;
  }
}

void LaneStats::on_answer(Deadline now) {
  last_progress_ = now;
  if (probing_) {
    needs_answer_ = false;
    probing_ = false;
    on_progress(now);
  }
}

void LaneStats::end_probe(Deadline now) {
  probing_ = false;
  since_ = waiting() ? now : unstamped;
}

void LaneStats::on_progress(Deadline now) {
  if (since_ != unstamped && since_ != now) {
    // Jacobson's estimator. One outage must not teach it to sit out the next.
    const Duration gap = std::min(now - since_, 2 * timeout());
    if (mean_gap_ == Duration{}) {
      mean_gap_ = gap;
    }
    gap_deviation_ += (std::chrono::abs(gap - mean_gap_) - gap_deviation_) / 4;
    mean_gap_ += (gap - mean_gap_) / 8;
    if (was_idle_ && (least_round_trip_ == Duration{} || gap < least_round_trip_)) {
      least_round_trip_ = gap;
    }
  }
  was_idle_ = false;
  last_progress_ = now;
  since_ = waiting() ? now : unstamped;
}

void LaneStats::measure_rate(std::size_t bytes, Deadline now) {
  if (busy_since_ == unstamped) {
    return;
  }
  // What is acknowledged together arrived over the same time, which counts once.
  if (now != busy_since_ && busy_for_ >= rate_sample_time) {
    const double sample = static_cast<double>(busy_bytes_) / static_cast<double>(busy_for_.count());
    rate_ = rate_ == 0 ? sample : rate_ + (sample - rate_) / 4;
    rate_is_fresh_ = true;
    fast_bytes_ += sample >= fast_rate ? busy_bytes_ : 0;
    busy_for_ = {};
    busy_bytes_ = 0;
  }
  busy_for_ += now - std::exchange(busy_since_, now);
  busy_bytes_ += bytes;
}

void LaneStats::on_false_alarm(Deadline now) {
  // After a much longer silence it was right to leave, and the next one should be left as quickly.
  if (now - since_ < 8 * timeout()) {
    patience_ = 2 * timeout();
  }
}

void LaneStats::age() {
  patience_ /= 2;
  if (!std::exchange(rate_is_fresh_, false) && empty()) {
    constexpr double beyond_any_nic = 1000;
    rate_ = std::min(2 * rate_, beyond_any_nic);
  }
}

bool LaneStats::is_full() const {
  const auto wanted = [this] {
    return rate_ * static_cast<double>((2 * least_round_trip_ + timeout()).count());
  };
  return in_flight_ >= least_backlog && static_cast<double>(in_flight_) >= wanted();
}

Duration LaneStats::timeout() const {
  Duration least = mean_gap_ == Duration{} ? first_timeout : least_timeout;
  if (in_flight_ >= bulk_in_flight) {
    const auto two_slices = [this] {
      return Duration(static_cast<Duration::rep>(2 * static_cast<double>(largest_) / rate_));
    };
    least = std::max(least, rate_ == 0 ? first_timeout : two_slices());
  }
  return std::min(std::max({least, mean_gap_ + 4 * gap_deviation_, patience_}), longest_timeout);
}

}  // namespace railyard
