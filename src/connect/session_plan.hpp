#pragma once

#include <set>

#include "connect/peer_state.hpp"

namespace railyard {

/// Decides on which paths a session that this node opened should have lanes. It begins with a lane
/// for small messages and a standby, and grows with the session's traffic and its troubles.
class SessionPlan {
 public:
  SessionPlan(const ConnectContext& context, const SessionRecord& record, RailFilter filter)
      : context_(context), record_(record), demand_{.filter = std::move(filter)} {}

  [[nodiscard]] const RailFilter& filter() const { return demand_.filter; }
  [[nodiscard]] std::map<RailPair, Deadline>& refusals() { return demand_.refusals; }
  [[nodiscard]] bool is_spread() const { return spread_; }
  /// How many lanes the session should have on a path that is wanted.
  [[nodiscard]] unsigned width(RailPair rails) const;
  [[nodiscard]] PathCost best_between(const Gpus& gpus) const;

  /// Plans around those of `attempts` that are overdue. `opened` is whether the session has had a
  /// lane.
  [[nodiscard]] std::vector<RailPair> wanted(std::list<ConnectAttempt>& attempts, bool opened);
  /// When time alone may change what is wanted.
  [[nodiscard]] Deadline next_change(const std::list<ConnectAttempt>& attempts, bool opened) const;

  /// From now on, the session wants a lane on every rail.
  void spread();
  /// From now on, the session also wants lanes between the NICs of these GPUs.
  void add_gpus(const Gpus& gpus) { demand_.gpus.push_back(gpus); }
  /// From now on, the session wants as many lanes on these rails as it takes to fill them.
  void widen(RailPair rails) { busy_.insert(rails); }
  /// All the lanes have been silent for so long. Only one that answers can show that they are dead,
  /// and not the peer busy, so for a while the session wants more.
  void add_standbys(Duration silence);
  /// Goes back to the first lanes.
  void narrow();

 private:
  [[nodiscard]] PeerPaths& paths() const;
  [[nodiscard]] Deadline overdue_at(const ConnectAttempt& attempt, bool opened) const;
  void plan_around_overdue(std::list<ConnectAttempt>& attempts, bool opened);

  const ConnectContext& context_;
  const SessionRecord& record_;
  LaneDemand demand_;
  bool spread_ = false;
  bool searching_ = false;  ///< it dials every rail, since one of its choices has not answered
  unsigned overdue_rounds_ = 0;
  Deadline extra_standbys_until_ = no_deadline;
  std::set<RailPair> busy_;
};

}  // namespace railyard
