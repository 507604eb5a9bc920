#pragma once

// What passes between a session and the slow path.

#include <atomic>
#include <memory>

#include <railyard/session.hpp>

#include "base/counter.hpp"
#include "base/cpu.hpp"
#include "pmd/port.hpp"
#include "rails/selection.hpp"

namespace railyard {

class SessionCore;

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

/// Both ends know a lane by the same number, which is never 0 and never used again.
using LaneId = std::uint32_t;

/// The `Counters` of one lane, on cache lines that no other worker writes. Each event is counted
/// only here, and the slow path makes the sums.
struct alignas(cache_line) LaneCounters {
  Counter tx_bytes;
  Counter rx_bytes;
  Counter tx_messages;
  Counter rx_messages;
  Counter credit_stalls;
  Counter queue_stalls;
  Counter failovers;
  Counter replayed_frames;
  Counter duplicate_frames;
  Counter damaged_frames;
  Counter fault_drops;
  Counter unhandled_messages;
  Counter refused_requests;
  Counter protocol_errors;
  Counter budget_stalls;
};

/// One worker's queues on one rail.
struct RailPort {
  unsigned rail = 0;
  std::shared_ptr<pmd::Port> port{};
  bool needs_registration = false;
};

/// What a drill does to the frames that leave by a rail.
struct Fault {
  double drop_share = 0;
  Duration delay{};

  bool operator==(const Fault&) const = default;
};

/// What the slow path wants of a lane.
struct LaneOrders {
  enum class Duty : std::uint8_t {
    serve,
    drain,  ///< close it once neither side has anything on it
    close,  ///< at once: a link is down
  };

  Duty duty = Duty::serve;
  Standing standing{};
  /// Report each answer to a probe, and probe often: the pair's score is not full.
  bool recovering = false;
  Fault fault{};

  bool operator==(const LaneOrders&) const = default;
};

/// A connected lane, and what the slow path knows about its far end.
struct LaneBinding {
  LaneId id = 0;
  RailPort port{};
  std::unique_ptr<pmd::Lane> lane{};
  std::shared_ptr<LaneCounters> counters{};
  LaneOrders orders{};
  /// Equal lanes are sorted by `order`, and `turn` picks the one for small messages. Both ends have
  /// the same values, so that a reply takes the lane of its request.
  std::uint32_t order = 0;
  std::uint32_t turn = 0;
  SessionInfo info{};
  bool checksums = false;
  bool peer_restarted = false;
  std::size_t peer_max_message_size = 0;
  /// Set by the worker when frames have come, which shows the slow path that the peer lives.
  std::shared_ptr<std::atomic<bool>> heard{};
};

/// Word for the slow path. Workers call these, and they return at once.
class SessionControl : Immovable {
 public:
  virtual ~SessionControl() = default;

  /// A lane that is new, or recovering, has answered a probe.
  virtual void on_answer(SessionRef session, LaneId lane) = 0;
  /// With a `failure` if its rails are to blame.
  virtual void on_closed(SessionRef session, LaneId lane, std::optional<Error> failure) = 0;
  /// The session has been idle for `idle-timeout`, and can do without lanes.
  virtual void park(SessionRef session) = 0;
  /// It has work, and no lane for it.
  virtual void reopen(SessionRef session) = 0;
  /// It moves bytes between these GPUs. `GpuLanes::on_best` is the answer.
  virtual void serve_gpus(SessionRef session, const Gpus& gpus) = 0;
  /// It is down. With `tell_peer`, the peer may not know.
  virtual void forget(SessionRef session, bool tell_peer) = 0;
};

}  // namespace railyard
