#pragma once

#include <atomic>
#include <memory>

#include "base/immovable.hpp"
#include "slowpath/inbox.hpp"

namespace railyard {

/// What the workers tell the slow path about their sessions with one peer.
class PeerActivity : Immovable, public std::enable_shared_from_this<PeerActivity> {
 public:
  PeerActivity() = default;
  /// `on_awaited` runs from the inbox if work begins to wait after `try_rest`.
  PeerActivity(std::weak_ptr<Inbox> inbox, Function<void()> on_awaited)
      : inbox_(std::move(inbox)), on_awaited_(std::move(on_awaited)) {}

  // Any thread may call these.

  /// Frames have come, which shows that the peer lives.
  void note_frames() { heard_.store(true, std::memory_order_relaxed); }
  /// A session has work that only the peer can end.
  void begin_wait() {
    ++waits_;
    // This reads what `try_rest` writes, and the reverse, so one of the two sees the other.
    if (const auto inbox = resting_.exchange(false) ? inbox_.lock() : nullptr) {
      inbox->post([self = shared_from_this()] {
        if (self->on_awaited_) {
          self->on_awaited_();
        }
      });
    }
  }
  void end_wait() { --waits_; }

  // Only the slow path may call these.

  /// Whether frames have come since the last call.
  bool take_heard() { return heard_.exchange(false); }
  [[nodiscard]] bool awaited() const { return waits_ != 0; }
  /// Fails if work is waiting.
  bool try_rest() {
    resting_ = true;
    return !awaited();
  }
  void forget_callback() { on_awaited_.reset(); }

 private:
  std::atomic<bool> heard_ = false;
  std::atomic<bool> resting_ = false;
  std::atomic<unsigned> waits_ = 0;
  std::weak_ptr<Inbox> inbox_;
  Function<void()> on_awaited_;
};

}  // namespace railyard
