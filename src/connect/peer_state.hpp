#pragma once

#include <list>

#include "connect/context.hpp"
#include "connect/peer_paths.hpp"
#include "discovery/ticket.hpp"

namespace railyard {

class PathCheck;
class SessionRecord;

/// The code with which a slow path answers a liveness probe, which is a ticket for no session.
inline constexpr Errc alive_refusal = Errc::rejected;

/// One attempt to connect a lane, or to probe a peer's liveness. Destroying it cancels it.
struct ConnectAttempt {
  RailPair rails{};
  Ticket ticket{};
  Deadline begun{};
  RailPort port{};
  std::unique_ptr<pmd::Attempt> in_driver{};
  Subscription timer{};
  std::shared_ptr<void> counted{};  ///< among `ConnectContext::attempts`
  bool reached_host = false;        ///< as last seen
  /// The lane once it has connected, while it waits a moment for a better one.
  std::unique_ptr<pmd::Lane> lane{};
  Deadline waits_until{};
};

/// What all the sessions with one discovered peer share: the health of the paths to it, and the
/// numbers of its lanes and sessions. Its sessions keep it after the peer is lost.
class PeerState : Immovable {
 public:
  /// Finds the peer's state, or makes it.
  static const std::shared_ptr<PeerState>& of(ConnectContext& context, Peer& peer);
  PeerState(ConnectContext& context, Peer& peer);
  ~PeerState();

  /// Null once the peer is lost.
  [[nodiscard]] Peer* peer() const { return peer_; }
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] const std::shared_ptr<CounterSum>& counters() const { return counters_; }
  PeerPaths& paths() { return paths_; }
  /// `untried` is as for `PeerPaths::describe`.
  [[nodiscard]] NodeStatus::Peer status(bool untried);

  /// Its sessions, by the numbers that their connector gave them.
  std::map<std::uint32_t, SessionRecord*>& sessions() { return sessions_; }
  std::uint32_t next_session_number() { return ++last_session_; }
  // An acceptor takes each number of a session or a lane once. These fail for a repeat.
  [[nodiscard]] bool use_session_number(std::uint32_t number) { return used_sessions_.use(number); }
  [[nodiscard]] bool use_epoch(std::uint32_t epoch) { return used_epochs_.use(epoch); }

  /// Starts an attempt on its `rails`. `on_done` runs later, once, and may destroy the attempt.
  void start(ConnectAttempt& attempt, const std::shared_ptr<SessionHost>& worker,
             Function<void(Result<pmd::Connection>)> on_done);

  /// Follows a change to the rails of either node.
  void refresh();
  /// Has every session bring its lanes into line with the health of the paths.
  void review_sessions();
  /// Asks the peer's slow path, over every rail, whether it lives. That also shows it that we do.
  void probe_liveness();
  void on_lost(const Error& reason);

  /// Lowers the pair's health, and reviews the sessions if that changes anything for them.
  void note_failure(Path& pair, const Error& failure);
  /// Whether a `PathCheck` has failed within a lane's `silence`. If not, it may start one.
  [[nodiscard]] bool is_cut(RailPair rails, const std::shared_ptr<SessionHost>& worker,
                            Duration silence);
  /// The peer's host has answered over these rails. This ends their check.
  void on_path_reached(RailPair rails);
  void end_check(RailPair rails);

 private:
  ConnectContext& context_;
  Peer* peer_;
  std::uint64_t id_;
  std::shared_ptr<CounterSum> counters_ = std::make_shared<CounterSum>();
  PeerPaths paths_;
  std::map<std::uint32_t, SessionRecord*> sessions_;
  std::uint32_t last_epoch_ = 0;
  std::uint32_t last_session_ = 0;
  EpochWindow used_epochs_;
  EpochWindow used_sessions_;
  std::list<ConnectAttempt> probes_;
  Deadline no_probes_before_{};
  std::map<RailPair, std::unique_ptr<PathCheck>> checks_;
};

}  // namespace railyard
