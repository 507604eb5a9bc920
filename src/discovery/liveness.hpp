#pragma once

#include <algorithm>
#include <optional>

#include <railyard/types.hpp>

namespace railyard {

/// Judges from what was seen, and when, whether a peer still runs. It reads no clock.
class Liveness {
 public:
  Liveness(Duration round, Duration peer_timeout) : round_(round), peer_timeout_(peer_timeout) {}

  void on_life(Deadline now) { last_life_ = now; }
  /// Nothing listened at the peer's address.
  void on_refused(Deadline now) { refused_since_ = refused_since_.value_or(now); }
  void on_resumed() { refused_since_.reset(); }

  /// Allows one more round, in which to find each other again after a cut of almost `peer-timeout`.
  [[nodiscard]] bool timed_out(Deadline now) const {
    return now - last_life_ >= peer_timeout_ + round_;
  }
  /// Whether the refusals mean that its process has ended. Life that goes on after them shows that
  /// they are a firewall's.
  [[nodiscard]] bool has_exited(Deadline now) const {
    const Duration grace = std::max<Duration>(round_, std::chrono::milliseconds(500));
    return refused_since_ && last_life_ < *refused_since_ + grace &&
           now >= std::max(last_life_, *refused_since_) + grace;
  }

 private:
  Duration round_;
  Duration peer_timeout_;
  Deadline last_life_{};
  std::optional<Deadline> refused_since_;
};

}  // namespace railyard
