#pragma once

#include "connect/peer_state.hpp"

namespace railyard {

/// Tells a cut path from a congested one, for lanes that cannot. TCP retransmits ever more rarely,
/// so a few unlucky losses silence a connection for seconds. The check sends many independent
/// probes instead: congestion lets some of them through, and a cut lets none.
///
/// Its peer owns it, and destroys it as soon as anything gets through.
class PathCheck : Immovable {
 public:
  /// A lane on these rails has been silent for `silence`.
  PathCheck(ConnectContext& context, PeerState& peer, RailPair rails,
            std::shared_ptr<SessionHost> worker, Duration silence);

  /// Whether it is over, and no probe was answered.
  [[nodiscard]] bool has_failed() const { return failed_; }
  [[nodiscard]] Deadline begun() const { return begun_; }

 private:
  void send_probe();

  ConnectContext& context_;
  PeerState& peer_;
  RailPair rails_;
  std::shared_ptr<SessionHost> worker_;
  Deadline begun_;
  Duration span_;
  bool failed_ = false;
  std::list<ConnectAttempt> probes_;
  Subscription timer_;
};

}  // namespace railyard
