#pragma once

#include <vector>

#include "session/link.hpp"

namespace railyard {

/// Watches a session's lanes: proves new ones, probes silent ones, gives up on one that stays
/// silent while another answers, drains those that are no longer wanted, and has the peer fence the
/// dead. Silence on every lane proves nothing, since the peer's worker may be busy.
class Lookout : Immovable {
 public:
  Lookout(SessionCore& session, Link& link) : session_(session), link_(link) {}

  /// False while the only lane is one that cannot fail, and nothing is asked of it.
  [[nodiscard]] bool on_duty() const { return on_duty_; }
  [[nodiscard]] bool has_fences_to_send() const { return !to_ask_.empty() || !to_confirm_.empty(); }
  /// Whether a write that this side posted on a dead lane could still land.
  [[nodiscard]] bool writes_may_land() const { return !unfenced_.empty(); }

  void on_attached(Path& path, bool connected_here);
  void obey(Path& path, LaneOrders orders);
  /// Before the path is taken out of the link.
  void on_closed(Path& path, const Error& reason, bool abandoned_writes);
  /// Fences a lane while the session goes on.
  void close(Path& path, std::optional<Error> blame);

  void on_heard(Path& path, Deadline now) {
    if (path.state == Path::State::unheard) [[unlikely]] {
      begin_proof(path);
    }
    path.vigil.unheard_probes = 0;
    path.gauge.on_heard(now);
  }
  // These give false if the frame is malformed.
  [[nodiscard]] bool on_probe(Path& path, Bytes body);
  [[nodiscard]] bool on_ack(Path& path, Bytes body);
  [[nodiscard]] bool on_fence(const wire::Fence& fence);
  void on_fenced(LaneId lane);

  /// Sends the numbered frames that it owes.
  void pump();
  /// At the end of each service.
  void watch(Deadline now);
  /// About once a second. A session in use probes its lanes, unless its traffic shows them to work.
  void on_tick(bool in_use, bool heard);
  void probe_all();
  void stop() { timer_.stop(); }

 private:
  [[nodiscard]] Deadline now() const;
  void begin_proof(Path& path);
  void on_answer(Path& path);
  /// Another lane that has shown progress after `time`.
  [[nodiscard]] Path* witness(const Path& path, Deadline time) const;
  void judge(Path& path, Deadline now);
  void suspect(Path& path);
  void begin_drain(Path& path);
  void reconsider();
  void probe(Path& path);

  // Each returns when it next needs to run.
  Deadline watch_silence(Path& path, Deadline now);
  Deadline watch_tail(Path& path, Deadline now);
  Deadline watch_recovery(Path& path, Deadline now);
  Deadline watch_for_lost_ack(Deadline now);

  void advance_drain(Path& path);
  void send_owed(Path& path);
  void on_timer();

  SessionCore& session_;
  Link& link_;
  bool on_duty_ = false;

  LaneId to_denounce_ = 0;  ///< a suspect that the peer has not been told of

  std::uint32_t word_mark_ = 0;
  Deadline word_awaited_since_{};
  Deadline next_reminder_{};

  std::vector<wire::Fence> to_ask_;  ///< closed here; the peer must fence them too
  std::vector<LaneId> unfenced_;     ///< those of them that had writes on their way
  std::vector<LaneId> to_confirm_;   ///< the peer has asked; answered once they have closed

  Deadline timer_due_{};
  Timer timer_ = Timer::calling<&Lookout::on_timer>(this);
};

}  // namespace railyard
