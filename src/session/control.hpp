#pragma once

#include "base/ref_counted.hpp"
#include "stream/binding.hpp"

namespace railyard {

class SessionCore;

/// Keeps a session's memory alive. Unlike a `Session`, it does not keep the session open.
using SessionRef = Ref<SessionCore>;

/// What sessions tell the slow path. Workers call these, and they return at once.
class SessionControl : Immovable {
 public:
  virtual ~SessionControl() = default;

  /// A lane that is new, or recovering, has answered a probe.
  virtual void on_answer(SessionRef session, LaneId lane) = 0;
  /// A lane that backs off has been silent for so long. The slow path decides whether it is cut.
  virtual void on_stalled(SessionRef session, LaneId lane, Duration silence) = 0;
  /// None of the session's lanes has answered for so long.
  virtual void on_silent(SessionRef session, Duration silence) = 0;
  /// The session has bulk data, for which every rail should have a lane.
  virtual void on_bulk(SessionRef session) = 0;
  /// A lane carries so much that its rails should have more.
  virtual void on_busy(SessionRef session, LaneId lane) = 0;
  /// A lane has closed, with a `failure` if its rails are to blame.
  virtual void on_closed(SessionRef session, LaneId lane, std::optional<Error> failure) = 0;
  /// The session has been idle for `idle-timeout`, and can do without lanes.
  virtual void park(SessionRef session) = 0;
  /// The session has work, and no lane for it.
  virtual void reopen(SessionRef session) = 0;
  /// The session moves bytes between these GPUs. `GpuLanes::on_best` is the answer.
  virtual void serve_gpus(SessionRef session, const Gpus& gpus) = 0;
  /// The session is down. With `tell_peer`, the peer may not know.
  virtual void forget(SessionRef session, bool tell_peer) = 0;
};

}  // namespace railyard
