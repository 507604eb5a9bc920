#pragma once

#include "base/ref_counted.hpp"
#include "stream/tx_ring.hpp"

namespace railyard {

/// The session, as its stream and its other parts see it. A reference keeps them all alive.
class StreamListener : public RefCounted {
 public:
  // Frames come in order and once each. The listener releases their credits.

  /// The body of a `messages` frame, whose number is one before `Stream::expected`.
  virtual void on_messages(Bytes records) = 0;
  /// Any other numbered frame, or a `close`. For bulk data it is a `DataFrame`.
  virtual void on_frame(const Arrival& frame) = 0;
  /// Where a data frame's bytes from `moved` on belong, or the first of them, while `keys` lives.
  /// This is asked before the frame's turn, and again for each piece. It is empty if they are
  /// refused or break the rules.
  virtual MutableBytes place(DataFrame& frame, const KeyTable::Reader& keys) = 0;
  /// The peer has handled more frames.
  virtual void on_delivered() = 0;
  /// Whether the operation's buffer has been taken back, so that a replay must not read it.
  virtual bool has_lost_memory(SourceOwner& operation) = 0;

  virtual void on_copied(LaneState& lane, std::uint64_t cookie) = 0;
  /// A lane that is new, or recovering, has answered a probe.
  virtual void on_lane_answered(LaneId lane) = 0;
  /// A lane that backs off has been silent for long, which congestion could explain. This is
  /// repeated for as long as it lasts.
  virtual void on_lane_stalled(LaneId lane, Duration silence) = 0;
  /// None of several lanes has answered for so long. This is repeated for as long as it lasts.
  virtual void on_silent(Duration silence) = 0;
  /// Either end has bulk data, and a lane's config `may_spread`.
  virtual void on_bulk() = 0;
  /// A lane whose rails could have more lanes has been busy. Only the connector is told, once.
  virtual void on_lane_busy(LaneId lane) = 0;
  /// A lane's state has changed, and perhaps the choice of the primary one.
  virtual void on_lanes_changed() = 0;
  /// Asks for lanes between the rails of these GPUs.
  virtual void request_lanes(const Gpus& gpus) = 0;
  /// The listener must `Stream::remove` the lane.
  virtual void on_lane_closed(LaneState& lane, const Error& cause) = 0;

  /// Fences the lanes, and then fails everything. It ends nothing before it returns.
  virtual void abort(const Error& reason) = 0;
  /// Aborts because the peer has broken the rules, and tells it so.
  virtual void protocol_error(const char* what) = 0;
  [[nodiscard]] virtual SessionInfo info() const = 0;
};

}  // namespace railyard
