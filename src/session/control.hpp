#pragma once

// What passes between a session and the slow path.

#include <atomic>
#include <memory>

#include <railyard/session.hpp>

#include "pmd/port.hpp"
#include "session/link.hpp"

namespace railyard {

/// Keeps a session's memory alive. Unlike a `Session`, it does not keep the session open.
class SessionRef {
 public:
  SessionRef() = default;
  explicit SessionRef(SessionCore& core) noexcept;
  SessionRef(const SessionRef& other) noexcept : SessionRef(*other.core_) {}
  SessionRef(SessionRef&& other) noexcept : core_(std::exchange(other.core_, nullptr)) {}
  SessionRef& operator=(SessionRef other) noexcept {
    std::swap(core_, other.core_);
    return *this;
  }
  ~SessionRef();

  SessionCore* operator->() const { return core_; }
  SessionCore& operator*() const { return *core_; }

 private:
  SessionCore* core_ = nullptr;
};

/// One worker's queues on one rail.
struct RailPort {
  unsigned rail = 0;
  std::shared_ptr<pmd::Port> port{};
  std::shared_ptr<Traffic> traffic{};
};

/// A connected lane, and what the slow path knows about its far end.
struct LaneBinding {
  RailPort port{};
  std::unique_ptr<pmd::Lane> lane{};
  SessionInfo info{};
  bool checksums = false;
  bool peer_restarted = false;
  std::size_t peer_max_message_size = 0;
  /// Set by the worker when frames have come, so that the slow path need not ask.
  std::shared_ptr<std::atomic<bool>> heard{};
};

/// Requests to the slow path. Workers call these, and they return at once.
class SessionControl : Immovable {
 public:
  virtual ~SessionControl() = default;

  /// The session was closed for being idle, and now has work.
  virtual void reopen(SessionRef session) = 0;
  /// The session is down. With `tell_peer`, it had no lane to say so on.
  virtual void forget(SessionRef session, bool tell_peer) = 0;
};

}  // namespace railyard
