#pragma once

#include <vector>

#include "stream/lane_state.hpp"

namespace railyard {

/// Watches a session's lanes: proves new ones, probes silent ones, drains those that are no longer
/// wanted, and has the peer fence the dead. Traffic leaves a lane within milliseconds if it is
/// silent while another answers, but the lane is closed only on evidence that congestion cannot
/// give. Silence on every lane proves nothing, since the peer's worker may be busy.
class LaneMonitor : Immovable {
 public:
  explicit LaneMonitor(Stream& stream) : stream_(stream) {}

  [[nodiscard]] bool has_fences_to_send() const { return !to_ask_.empty() || !to_confirm_.empty(); }
  /// Whether a write that this side posted on a dead lane could still land.
  [[nodiscard]] bool writes_may_land() const { return !unfenced_.empty(); }

  void on_attached(LaneState& lane, bool connected_here);
  void configure(LaneState& lane, LaneConfig config);
  /// Call it while the closed lane is still in the stream.
  void on_closed(LaneState& lane, const Error& reason, bool abandoned_writes);
  /// Fences a lane while the session goes on.
  void close(LaneState& lane, std::optional<Error> blame);

  void on_heard(LaneState& lane, Deadline now) {
    if (lane.state == LaneState::State::unheard) [[unlikely]] {
      begin_proof(lane);
    }
    lane.probes.unheard_probes = 0;
    lane.stats.on_heard(now);
  }
  // These return false if the frame is malformed.
  [[nodiscard]] bool on_probe(LaneState& lane, Bytes body);
  [[nodiscard]] bool on_ack(LaneState& lane, Bytes body);
  [[nodiscard]] bool on_fence(const wire::Fence& fence);
  void on_fenced(LaneId lane);

  /// Sends the numbered frames that the monitor owes the peer.
  void pump();
  /// Starts the clocks of what has been sent, and acts on those that have run out. It is called at
  /// the end of each service.
  void watch(Deadline now);
  /// Runs each second. A session in use probes its lanes, unless its traffic shows them to work.
  void on_tick(bool in_use, bool heard);
  void probe_all();
  void stop() { timer_.stop(); }

 private:
  [[nodiscard]] Deadline now() const;
  void begin_proof(LaneState& lane);
  void on_answer(LaneState& lane);
  /// Finds another lane that has shown progress after `time`.
  [[nodiscard]] LaneState* other_live_lane(const LaneState& lane, Deadline time) const;
  [[nodiscard]] LaneState* outliving_lane(LaneState& lane, Deadline time, Duration gap);
  void judge(LaneState& lane, Duration silence);
  void suspect(LaneState& lane);
  [[nodiscard]] Duration time_as_suspect(const LaneState& lane) const;
  [[nodiscard]] bool is_overdue_suspect(LaneState& lane);
  void note_bulk();
  void note_busy(LaneState& lane);
  void begin_drain(LaneState& lane);
  void on_lanes_changed();
  void probe(LaneState& lane);

  void inspect(Deadline now);
  // Each of these returns the time at which it next needs to run.
  Deadline watch_silence(LaneState& lane, Deadline now);
  Deadline watch_tail(LaneState& lane, Deadline now);
  Deadline watch_recovery(LaneState& lane, Deadline now);
  Deadline watch_for_lost_ack(Deadline now);

  void advance_drain(LaneState& lane);
  void send_owed(LaneState& lane);
  void on_timer();

  Stream& stream_;
  bool may_fail_ = false;   ///< some lane keeps its frames for replay
  bool unsettled_ = false;  ///< some lane needs more than its clock started
  bool has_bulk_ = false;   ///< this acceptor has had bulk data since the last tick

  LaneId to_report_ = 0;  ///< a suspect that the peer has not been told of

  std::uint32_t ack_mark_ = 0;
  Deadline ack_awaited_since_{};
  Deadline next_reminder_{};

  std::vector<wire::Fence> to_ask_;  ///< closed here; the peer must fence them too
  std::vector<LaneId> unfenced_;     ///< those of them that had writes on their way
  std::vector<LaneId> to_confirm_;   ///< the peer has asked; answered once they have closed

  Deadline timer_due_{};
  Timer timer_ = Timer::calling<&LaneMonitor::on_timer>(this);
};

}  // namespace railyard
