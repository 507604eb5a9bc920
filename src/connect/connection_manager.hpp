#pragma once

#include "connect/session_record.hpp"

namespace railyard {

/// What the application asked of a new session.
struct Destination {
  std::optional<unsigned> worker{};
  RailFilter filter{};
};

/// Admits sessions and lanes, and keeps a `SessionRecord` for each session and a `PeerState` for
/// each peer. Only the side that opened a session connects its lanes. The slow path owns it.
class ConnectionManager : Immovable {
 public:
  explicit ConnectionManager(ConnectContext context) : context_(std::move(context)) {}

  /// Opens a new session, once the peer table has found its peer.
  void connect(const SessionRef& session, const std::shared_ptr<PeerEntry>& entry,
               const Destination& destination);
  /// Checks the ticket of a lane that a peer is connecting, which may also open a session.
  Result<pmd::Admission> admit(pmd::Rail& entrance, Bytes signed_ticket);
  void refuse_new_sessions() { refusing_ = true; }

  /// Null if the session has been forgotten.
  SessionRecord* find(const SessionCore& session);
  void forget(const SessionCore& session, bool tell_peer);

  // Reports from discovery, which `DiscoveryHooks` describes.

  void on_node_info(Peer& peer);
  void on_signal(Peer& peer, ControlType type, std::uint32_t number);
  void on_silence(Peer& peer) { state_of(peer).probe_liveness(); }
  LaneEvidence lane_evidence(Peer& peer);
  void on_lost(Peer& peer, const Error& reason);

  void on_rails_changed();
  [[nodiscard]] bool has_lanes_on(const LocalRail& rail) const;
  /// The health of the rail's best pair, if any has been tried.
  [[nodiscard]] std::optional<Health> health_of(const LocalRail& rail) const;
  [[nodiscard]] std::vector<NodeStatus::Peer> status_of_peers();
  /// Lists the open lanes, oldest first.
  [[nodiscard]] std::vector<NodeStatus::Lane> status_of_lanes() const;

 private:
  PeerState& state_of(Peer& peer) { return *PeerState::of(context_, peer); }
  SessionRecord& add_record(const SessionRef& session, std::uint16_t peer_worker);
  Result<SessionRecord*> record_for(Peer& peer, const Ticket& ticket);
  Error explain_failure(SessionRecord& record, std::uint16_t rail, const Error& cause);
  Result<unsigned> choose_worker(const Ticket& ticket);
  [[nodiscard]] Status check_limits() const;

  ConnectContext context_;
  unsigned next_worker_ = 0;
  bool refusing_ = false;
};

}  // namespace railyard
