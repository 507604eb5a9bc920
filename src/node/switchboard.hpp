#pragma once

#include <unordered_map>

#include "discovery/discovery.hpp"
#include "discovery/ticket.hpp"
#include "node/rail_set.hpp"
#include "node/worker_core.hpp"

namespace railyard {

/// Builds lanes for sessions, both those that this node opens and those that it accepts, and hands
/// them to the workers. The slow path owns it.
class Switchboard : Immovable {
 public:
  struct Parts {
    EventLoop& loop;
    const Settings& settings;
    RailSet& rails;
    Discovery& discovery;
    PeerTable& table;
    const std::vector<std::shared_ptr<WorkerCore>>& workers;
  };

  explicit Switchboard(const Parts& parts) : parts_(parts) {}

  /// The peer table has answered for a new session.
  void connect(const SessionRef& session, const std::shared_ptr<PeerEntry>& entry,
               std::optional<unsigned> peer_worker);
  void reopen(const SessionCore& session);
  void forget(const SessionCore& session, bool tell_peer);
  Result<pmd::Admission> admit(pmd::Rail& rail, Bytes signed_ticket);

  void on_signal(Peer& peer, ControlType type, std::uint32_t number);
  void on_lost(Peer& peer, const Error& reason);
  void refuse_new_sessions() { refusing_ = true; }
  [[nodiscard]] std::size_t sessions_with(const Peer& peer) const;

 private:
  struct Line {
    SessionRef session;
    std::uint64_t peer_key = 0;
    std::uint32_t number = 0;  ///< 0 until it has had a lane
    std::uint16_t peer_worker = Ticket::any_worker;

    // A connector's.
    std::shared_ptr<PeerEntry> entry{};

    bool refreshed = false;  ///< has pinged again after a failure
    NodeCard card{};
    std::vector<RailPair> untried{};
    std::vector<Error> failures{};
    std::unique_ptr<pmd::Attempt> attempt{};
    Subscription timer{};
  };

  /// What goes with one discovery connection.
  struct Trunk {
    std::unordered_map<std::uint32_t, const SessionCore*> sessions;
    std::uint32_t last_epoch = 0;
    EpochWindow epochs;
  };

  // connect.cpp.
  void dial(Line& line);
  void try_next(Line& line);
  Status attempt(Line& line, Peer& peer, const RailPair& pair);
  void on_connected(Line& line, Ticket ticket, RailPair pair, const RailPort& port,
                    Result<pmd::Connection> connection);
  void give_up(Line& line);
  void on_refreshed(Line& line);
  static void report_failure(const Line& line);

  // switchboard.cpp.
  Result<unsigned> choose_worker(const Ticket& ticket, const Line* line);
  void on_accepted(const Ticket& ticket, const RailPort& port, std::unique_ptr<pmd::Lane> lane);
  Line* find(std::uint64_t peer_key, std::uint32_t number);
  void hand_over(const Line& line, const Peer& peer, const RailPort& port,
                 std::unique_ptr<pmd::Lane> lane, const pmd::RailInfo* peer_rail) const;
  static void end(const SessionRef& session, const Error& reason);
  [[nodiscard]] Status check_limits() const;

  Parts parts_;
  std::unordered_map<const SessionCore*, Line> lines_;
  std::unordered_map<std::uint64_t, Trunk> trunks_;
  unsigned next_worker_ = 0;
  bool refusing_ = false;
};

}  // namespace railyard
