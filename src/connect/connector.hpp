#pragma once

#include <set>

#include "connect/peer_state.hpp"

namespace railyard {

/// Connects the lanes of a session that this node opened. It begins with a lane for small messages
/// and a standby, spreads over the other rails for bulk data, and tries each path again for as long
/// as it fails. The session's record owns it.
class Connector : Immovable {
 public:
  Connector(ConnectContext& context, SessionRecord& record, std::shared_ptr<PeerEntry> entry,
            RailFilter filter);

  [[nodiscard]] PeerEntry& entry() const { return *entry_; }
  /// The pairs of rails on which the session should have a lane.
  [[nodiscard]] std::vector<RailPair> wanted();
  [[nodiscard]] PathCost best_between(const Gpus& gpus) const;
  /// From now on, the session also wants lanes between the NICs of these GPUs.
  void add_gpus(const Gpus& gpus) { demand_.gpus.push_back(gpus); }
  /// From now on, the session wants a lane on every rail.
  void spread();
  [[nodiscard]] bool is_spread() const { return spread_; }
  /// From now on, the session wants as many lanes on these rails as it takes to fill them.
  void widen(RailPair rails) { busy_.insert(rails); }
  /// All the lanes have been silent for so long. Only one that answers can show that they are dead,
  /// and not the peer busy, so for a while the session wants more.
  void add_standbys(Duration silence);
  /// Undoes `spread` and `widen`.
  void narrow();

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
  [[nodiscard]] Deadline overdue_at(const ConnectAttempt& attempt) const;
  void plan_around_overdue();
  [[nodiscard]] bool waits_for_room(RailPair rails, const Error& cause);
  void on_connected(ConnectAttempt& attempt, std::unique_ptr<pmd::Lane> lane);
  void on_failed(ConnectAttempt& attempt, const Error& cause);
  Deadline hand_over_connected();
  void fail_session();

  ConnectContext& context_;
  SessionRecord& record_;
  std::shared_ptr<PeerEntry> entry_;
  LaneDemand demand_;
  bool spread_ = false;
  bool searching_ = false;  ///< it dials every rail, since one of its choices has not answered
  unsigned overdue_rounds_ = 0;
  std::set<RailPair> busy_;
  Deadline next_further_lanes_{};
  Deadline extra_standbys_until_ = no_deadline;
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
