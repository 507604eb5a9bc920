#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include <railyard/types.hpp>

namespace railyard {

/// What the lanes to a peer say about whether its process has ended.
enum class LaneEvidence : std::uint8_t {
  inconclusive,
  held,  ///< a socket is open, which the peer's kernel would have closed
  gone,  ///< no lane is left
};

/// A peer with no work waiting is probed at least this often, in rounds of `keepalive`. That keeps
/// its connection known to address translators and load balancers.
inline constexpr unsigned longest_rest_rounds = 32;

/// How long a node's idle peers must rest between probes, for it to handle only `probes_per_round`.
/// It is zero while they are few.
inline Duration rest_among(std::size_t peers, unsigned probes_per_round, Duration round) {
  const std::size_t rounds = std::min<std::size_t>(peers / probes_per_round, longest_rest_rounds);
  return rounds < 2 ? Duration{} : static_cast<int>(rounds) * round;
}

/// Judges from what was seen, and when, whether a peer still runs. It reads no clock.
class Liveness {
 public:
  /// A peer that runs shows life within `quiet_rounds` of losing its discovery connection.
  Liveness(Duration round, Duration peer_timeout, int quiet_rounds = 1)
      : round_(round),
        peer_timeout_(peer_timeout),
        grace_(std::max(quiet_rounds * round, shortest_grace)) {}

  /// Frames have come, perhaps as much as a round ago.
  void on_life(Deadline time) { last_life_ = std::max(last_life_, time); }
  /// Nothing is asked of the peer before `time`, so its silence until then means nothing.
  void excuse_until(Deadline time) { excused_until_ = time; }
  /// Work that waits for the peer cuts its excuse short. A worker reports it up to a round late.
  void set_awaited(bool awaited, Deadline now) {
    awaited_since_ = awaited ? std::min(awaited_since_, now - round_ / 2) : Deadline::max();
  }
  /// The peer's slow path has just answered on a rail, so the signs of its exit are a proxy's or a
  /// firewall's.
  void on_answer(Deadline now) {
    last_life_ = now;
    if (std::exchange(suspected_since_, std::nullopt)) {
      disproved_ = true;
    }
  }
  /// The discovery connection was closed or refused, by the peer's host or by something on the way.
  void on_sign_of_exit(Deadline now) {
    if (!disproved_) {
      suspected_since_ = suspected_since_.value_or(now);
    }
  }
  /// The peer's end of a lane has closed. If the peer runs, it answers again within half a round.
  void on_closed_lane(Deadline now) {
    lane_closed_at_ = now;
    if (std::exchange(disproved_, false)) {
      suspected_since_ = now + round_ / 2;
    }
  }
  void on_resumed() {
    suspected_since_.reset();
    disproved_ = false;
  }

  /// Allows one more round, in which to find each other again after a cut of almost `peer-timeout`.
  [[nodiscard]] bool timed_out(Deadline now) const {
    return now - std::max(last_life_, asked_since()) >= peer_timeout_ + round_;
  }
  /// Whether the rails bear the signs of an exit out.
  [[nodiscard]] bool has_exited(Deadline now, LaneEvidence lanes) const {
    if (!suspected_since_ || lanes == LaneEvidence::held) {
      return false;
    }
    // An idle session has no lanes either, so the peer must have closed one at about that time.
    if (lanes == LaneEvidence::gone && lane_closed_at_ &&
        *lane_closed_at_ + grace_ >= *suspected_since_) {
      return now >= *suspected_since_ + std::max(round_ / 2, shortest_grace);
    }
    return last_life_ < *suspected_since_ + grace_ &&
           now >= std::max({last_life_, *suspected_since_, asked_since()}) + grace_;
  }

 private:
  static constexpr Duration shortest_grace = std::chrono::milliseconds(500);

  [[nodiscard]] Deadline asked_since() const { return std::min(excused_until_, awaited_since_); }

  Duration round_;
  Duration peer_timeout_;
  Duration grace_;
  Deadline last_life_{};
  Deadline excused_until_{};
  Deadline awaited_since_ = Deadline::max();
  std::optional<Deadline> suspected_since_;
  std::optional<Deadline> lane_closed_at_;
  bool disproved_ = false;
};

}  // namespace railyard
