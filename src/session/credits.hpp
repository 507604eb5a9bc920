#pragma once

// Flow control, as arithmetic alone. Counts are cumulative and wrap at 16 bits.

#include <algorithm>
#include <cstdint>

#include "session/wire.hpp"

namespace railyard {

constexpr unsigned credits_for(std::size_t body_size) {
  return body_size <= wire::credit_size
             ? 1
             : static_cast<unsigned>((body_size + wire::credit_size - 1) / wire::credit_size);
}

/// What this side may still send.
class SendCredits {
 public:
  [[nodiscard]] unsigned available() const { return available_; }
  /// The most that were ever available at once. As many will be again when the peer catches up.
  [[nodiscard]] unsigned peak() const { return peak_; }
  [[nodiscard]] bool runs_low_after(unsigned count) const {
    return available_ - count <= peak_ / 2;
  }

  [[nodiscard]] std::uint16_t granted() const { return granted_; }

  void spend(unsigned count) { available_ -= count; }

  /// False if the peer's count is past the limit. One that has been overtaken is ignored.
  [[nodiscard]] bool update(std::uint16_t granted) {
    const auto more = static_cast<std::int16_t>(granted - granted_);
    if (more < 0) {
      return true;
    }
    available_ += static_cast<unsigned>(more);
    granted_ = granted;
    peak_ = std::max(peak_, available_);
    return available_ <= wire::max_credits;
  }

  [[nodiscard]] unsigned surplus() const {
    return available_ - std::min(available_, wire::base_credits);
  }
  void give_back(unsigned count) {
    available_ -= count;
    peak_ -= count;
  }

 private:
  unsigned available_ = wire::base_credits;
  unsigned peak_ = wire::base_credits;
  std::uint16_t granted_ = wire::base_credits;
};

/// What the peer may send. Its window grows from the worker's pool on demand, and shrinks only when
/// the peer gives credits back, so a frame on its way is always covered.
class ReceiveCredits {
 public:
  /// False if the peer did not have them.
  [[nodiscard]] bool charge(unsigned count) {
    if (count > with_peer_) {
      return false;
    }
    with_peer_ -= count;
    return true;
  }
  void release(unsigned count) { owed_ += count; }

  /// The count for an outgoing header.
  [[nodiscard]] std::uint16_t announcement() const {
    return static_cast<std::uint16_t>(granted_ + owed_);
  }
  /// That header has been sent.
  void announce() {
    granted_ = announcement();
    with_peer_ += std::exchange(owed_, 0);
  }
  [[nodiscard]] unsigned owed() const { return owed_; }
  [[nodiscard]] unsigned window() const { return window_; }

  /// Doubles the window, but leaves at least half of the pool to others. False if it cannot.
  bool grow(unsigned limit, unsigned& pool) {
    const unsigned more = std::min({window_, limit - std::min(limit, window_), pool / 2});
    pool -= more;
    window_ += more;
    owed_ += more;
    return more != 0;
  }
  /// False if the peer gave back more than it could.
  [[nodiscard]] bool shrink(unsigned count, unsigned& pool) {
    if (count > window_ - wire::base_credits || !charge(count)) {
      return false;
    }
    window_ -= count;
    pool += count;
    return true;
  }
  /// When the session is over.
  void reset(unsigned& pool) {
    pool += window_ - wire::base_credits;
    *this = {};
  }

 private:
  unsigned window_ = wire::base_credits;
  unsigned with_peer_ = wire::base_credits;
  unsigned owed_ = 0;
  std::uint16_t granted_ = wire::base_credits;
};

}  // namespace railyard
