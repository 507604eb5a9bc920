#pragma once

#include <set>

#include "connect/peer_state.hpp"

namespace railyard {

/// Connects the lanes of a session that this node opened. It tries all of them at once, so that a
/// rail that cannot be reached holds nothing up, and tries each again for as long as it fails.
/// The session's record owns it.
class Connector : Immovable {
 public:
  Connector(ConnectContext& context, SessionRecord& record, std::shared_ptr<PeerEntry> entry,
            RailFilter filter);

  [[nodiscard]] PeerEntry& entry() const { return *entry_; }
  /// The pairs of rails on which the session should have a lane.
  [[nodiscard]] std::vector<RailPair> wanted() const;
  [[nodiscard]] PathCost best_between(const Gpus& gpus) const;
  /// From now on, the session also wants lanes between the NICs of these GPUs.
  void add_gpus(const Gpus& gpus) { gpus_.push_back(gpus); }
  /// From now on, the session wants as many lanes on these rails as it takes to fill them.
  void widen(RailPair rails) { busy_.insert(rails); }
  void narrow() { busy_.clear(); }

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
  void try_other_partners();
  void on_connected(ConnectAttempt& attempt, std::unique_ptr<pmd::Lane> lane);
  void on_failed(ConnectAttempt& attempt, const Error& cause);
  Deadline hand_over_connected();
  void fail_session();

  ConnectContext& context_;
  SessionRecord& record_;
  std::shared_ptr<PeerEntry> entry_;
  RailFilter filter_;
  std::vector<Gpus> gpus_;
  std::set<RailPair> busy_;
  Deadline next_further_lanes_{};
  Deadline begun_;
  bool opened_ = false;  ///< the session has had a lane
  bool pinged_again_ = false;
  bool awaits_ping_ = false;
  std::map<RailPair, Error> failures_;  ///< why each pair failed, until the session is opened
  Refusals refusals_;
  std::list<ConnectAttempt> attempts_;
  Subscription timer_;
  Subscription partner_timer_;
};

}  // namespace railyard
