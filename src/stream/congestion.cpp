#include "stream/congestion.hpp"

#include <algorithm>

#include "stream/wire.hpp"

namespace railyard {
namespace {

using namespace std::chrono_literals;

constexpr unsigned least_window = 2;
// Veno's beta: with this many of our packets in queues, a loss is taken to be congestion.
constexpr unsigned queue_threshold = 3;
constexpr std::uint32_t most_reordering = 64;

constexpr Duration first_probe_wait = 2ms;  // It holds until the round trip is measured.
constexpr Duration least_probe_margin = 10us;
constexpr unsigned most_doublings = 20;

}  // namespace

void Congestion::on_sent(std::uint32_t serial, std::size_t bytes, bool asks_ack) {
  const unsigned packets = packets_in(bytes);
  in_flight_ += packets;
  filled_ = filled_ || 2 * in_flight_ >= window_;
  unasked_ = asks_ack ? 0 : unasked_ + packets;
  newest_sent_ = serial;
  if (asks_ack && timing_ == Timing::nothing) {
    timing_ = Timing::frame;
    timed_serial_ = serial;
    timed_since_ = unstamped;
  }
}

void Congestion::on_arrived(std::uint32_t serial, std::size_t bytes, bool replayed, Deadline now) {
  const unsigned packets = packets_in(bytes);
  in_flight_ -= packets;
  on_progress();
  if (timing_ == Timing::frame && serial == timed_serial_) {
    // Karn's rule: of a frame that was sent twice, nobody knows which copy came.
    timed_since_ = replayed ? unstamped : timed_since_;
    end_timing(now);
  } else if (timing_ == Timing::probe && wire::before(timed_serial_, serial)) {
    timing_ = Timing::nothing;  // A lost probe must not keep frames from being timed.
  }
  if (!replayed && wire::before(serial, newest_arrived_)) {
    reordering_ = std::clamp(2 * (newest_arrived_ - serial) + 1, reordering_, most_reordering);
  } else if (!replayed) {
    newest_arrived_ = serial;
  }
  recovering_ = recovering_ && !wire::before(recovering_until_, serial);
  if (!recovering_ && filled_) {
    grow(std::min(packets, window_));
  }
}

void Congestion::grow(unsigned packets) {
  unsigned more = packets;
  if (window_ >= slow_start_until_) {
    towards_growth_ += packets;
    if (towards_growth_ < (has_queue() ? 2 : 1) * window_) {
      return;
    }
    towards_growth_ = 0;
    more = 1;
  }
  window_ = std::min(window_ + more, wire::max_credits);
  filled_ = 2 * (in_flight_ + packets) >= window_;
}

void Congestion::on_lost(std::uint32_t serial, std::size_t bytes) {
  in_flight_ -= packets_in(bytes);
  if (timing_ == Timing::frame && serial == timed_serial_) {
    timing_ = Timing::nothing;
  }
  if (recovering_ && !wire::before(recovering_until_, serial)) {
    return;
  }
  recovering_ = true;
  recovering_until_ = newest_sent_;
  towards_growth_ = 0;
  slow_start_until_ = window_ = std::max(has_queue() ? window_ / 2 : window_ * 4 / 5, least_window);
}

/// Vegas's estimate: the share of the round trip that is above the least is spent in queues.
bool Congestion::has_queue() const {
  return last_round_trip_ != Duration{} &&
         window_ * (last_round_trip_ - least_round_trip_) >= queue_threshold * last_round_trip_;
}

void Congestion::on_probe(std::uint32_t serial, Deadline now) {
  // Probes with one serial number have answers that look alike.
  const bool repeats = timing_ == Timing::probe && serial == timed_serial_;
  timing_ = Timing::probe;
  timed_serial_ = serial;
  timed_since_ = repeats ? unstamped : now;
  quiet_since_ = now;
  probes_ = std::min(probes_ + 1, most_doublings);
}

void Congestion::on_answer(std::uint32_t serial, Deadline now) {
  if (timing_ == Timing::probe && serial == timed_serial_) {
    end_timing(now);
    // A probe's answer is the only acknowledgement that fragments get.
    if (has_fragments()) {
      on_progress();
    }
  }
  fragments_ = 0;
  // Else the back-off stays. Answers to old probes must not keep new ones filling a long queue.
  quiet_since_ = unstamped;
}

void Congestion::on_progress() {
  quiet_since_ = unstamped;
  probes_ = 0;
}

/// Smooths the round trip and its variation as RFC 6298 does.
void Congestion::end_timing(Deadline now) {
  timing_ = Timing::nothing;
  if (timed_since_ == unstamped || now <= timed_since_) {
    return;
  }
  last_round_trip_ = now - timed_since_;
  least_round_trip_ = std::min(least_round_trip_, last_round_trip_);
  if (mean_round_trip_ == Duration{}) {
    mean_round_trip_ = last_round_trip_;
    deviation_ = last_round_trip_ / 2;
  }
  deviation_ += (std::chrono::abs(last_round_trip_ - mean_round_trip_) - deviation_) / 4;
  mean_round_trip_ += (last_round_trip_ - mean_round_trip_) / 8;
}

Deadline Congestion::stamp(Deadline now) {
  timed_since_ = timing_ == Timing::frame && timed_since_ == unstamped ? now : timed_since_;
  quiet_since_ = quiet_since_ == unstamped ? now : quiet_since_;
  const Duration wait = mean_round_trip_ == Duration{}
                            ? first_probe_wait
                            : mean_round_trip_ + std::max(4 * deviation_, least_probe_margin);
  return quiet_since_ + wait * (1U << probes_);
}

}  // namespace railyard
