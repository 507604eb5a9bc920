#pragma once

#include "connect/session_plan.hpp"

namespace railyard {

/// Connects the lanes that the plan of a session wants. It tries all of them at once, so that a
/// rail that cannot be reached holds nothing up, and tries each again for as long as it fails.
/// The session's record owns it.
class Connector : Immovable {
 public:
  Connector(ConnectContext& context, SessionRecord& record, std::shared_ptr<PeerEntry> entry,
            RailFilter filter);

  [[nodiscard]] PeerEntry& entry() const { return *entry_; }
  [[nodiscard]] SessionPlan& plan() { return plan_; }
  /// The pairs of rails on which the session should have a lane.
  [[nodiscard]] std::vector<RailPair> wanted() { return plan_.wanted(attempts_, opened_); }

  /// Joins the peer that discovery last found at the session's address, and starts connecting.
  void begin();
  /// Starts the attempts that are due for `wanted`, and cancels those for other pairs.
  void keep_lanes(std::span<const RailPair> wanted);
  void cancel_attempts();

  /// Whether the session has never had a lane, and has yet to get the answer to a second ping.
  [[nodiscard]] bool may_rediscover() const { return !opened_ && (!pinged_again_ || awaits_ping_); }
  /// For a session that could not be opened: pings the peer once more, or else fails the session.
  void rediscover_or_fail();

 private:
  [[nodiscard]] PeerPaths& paths() const;
  /// Whether the session has a lane on these rails that has answered.
  [[nodiscard]] bool has_proven_lane(RailPair rails) const;
  // Each of these returns when it should be called again.
  Deadline start_first_lane(RailPair rails);
  Deadline start_further_lanes(RailPair rails);
  void start(RailPair rails, unsigned index);
  [[nodiscard]] bool waits_for_room(RailPair rails, const Error& cause);
  void on_connected(ConnectAttempt& attempt, std::unique_ptr<pmd::Lane> lane);
  void on_failed(ConnectAttempt& attempt, const Error& cause);
  Deadline hand_over_connected();
  void fail_session();

  ConnectContext& context_;
  SessionRecord& record_;
  std::shared_ptr<PeerEntry> entry_;
  SessionPlan plan_;
  Deadline next_further_lanes_{};
  Deadline begun_;
  bool opened_ = false;  ///< the session has had a lane
  bool pinged_again_ = false;
  bool awaits_ping_ = false;
  std::map<RailPair, Error> failures_;    ///< why each pair failed, until the session is opened
  std::map<RailPair, Deadline> room_at_;  ///< when to dial again where room is being made
  std::list<ConnectAttempt> attempts_;
  Subscription timer_;
};

}  // namespace railyard
