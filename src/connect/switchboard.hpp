#pragma once

#include <list>
#include <unordered_map>

#include "connect/peer_paths.hpp"
#include "discovery/discovery.hpp"
#include "discovery/ticket.hpp"
#include "worker/worker_core.hpp"

namespace railyard {

/// What the application asked of a new session.
struct Destination {
  std::optional<unsigned> worker{};
  RailPins pins{};
};

/// Keeps each session supplied with lanes, hands them to its worker, and tells it what they are
/// worth. Only the side that opened a session connects them. The slow path owns it.
///
/// switchboard.cpp accepts and ends, connect.cpp connects, and upkeep.cpp follows health.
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
               const Destination& destination);
  Result<pmd::Admission> admit(pmd::Rail& entrance, Bytes signed_ticket);

  // From workers; see `SessionControl`.

  void on_answer(const SessionCore& session, LaneId lane);
  void on_closed(const SessionCore& session, LaneId lane, const std::optional<Error>& failure);
  void park(const SessionCore& session);
  void reopen(const SessionCore& session);
  void serve_gpus(const SessionCore& session, const Gpus& gpus);
  void forget(const SessionCore& session, bool tell_peer);

  // From discovery.

  void on_card(Peer& peer);
  void on_signal(Peer& peer, ControlType type, std::uint32_t number);
  void on_silence(Peer& peer);
  void on_lost(Peer& peer, const Error& reason);

  void on_rails_changed();
  void refuse_new_sessions() { refusing_ = true; }
  [[nodiscard]] bool has_lanes_on(const LocalRail& rail) const;
  /// Of its best pair, if any has been tried.
  [[nodiscard]] std::optional<Health> health_of(const LocalRail& rail) const;
  NodeStatus::Peer status_of(Peer& peer);
  /// Oldest first.
  [[nodiscard]] std::vector<NodeStatus::Lane> status_of_lanes() const;

 private:
  using Pair = PeerPaths::Pair;
  struct Line;

  /// An attempt at a lane, or at a sign of life.
  struct Dial {
    RailPair rails{};
    Ticket ticket{};
    Deadline begun{};
    RailPort port{};
    std::unique_ptr<pmd::Attempt> attempt{};
    Subscription timer{};
    /// Connected, but waiting a moment for a better one.
    std::unique_ptr<pmd::Lane> lane{};
    Deadline waits_until{};
  };

  /// What goes with one discovery exchange.
  struct Trunk {
    Peer* peer = nullptr;  ///< null once it is lost
    std::uint64_t id = 0;
    std::shared_ptr<CounterSum> counters = std::make_shared<CounterSum>();
    PeerPaths paths;
    std::map<std::uint32_t, Line*> lines;
    std::uint32_t last_epoch = 0;
    std::uint32_t last_session = 0;
    EpochWindow epochs;
    EpochWindow sessions;
    std::list<Dial> probes;
    Deadline probes_rest_until{};
  };

  struct LaneRecord {
    RailPair rails{};
    LaneOrders orders{};
    std::uint64_t id = 0;  ///< in the node, where a `LaneId` is in one exchange
    std::shared_ptr<LaneCounters> counters{};
    std::optional<Deadline> first_answer{};
  };

  /// The slow path's side of a session.
  struct Line {
    SessionRef session{};
    std::shared_ptr<Trunk> trunk{};
    std::uint32_t number = 0;
    std::uint16_t peer_worker = Ticket::any_worker;
    std::map<LaneId, LaneRecord> lanes{};
    /// It has work and no lane that answers.
    enum class Need : std::uint8_t { none, waiting, overdue } need = Need::none;
    Deadline needy_since{};
    std::optional<Error> verdict{};  ///< it is about to end
    Subscription end_timer{};

    // A connector's.
    std::shared_ptr<PeerEntry> entry{};
    RailPins pins{};
    std::vector<Gpus> gpus{};
    Deadline begun{};
    bool opened = false;  ///< it has had a lane
    bool parked = false;
    bool refreshed = false;  ///< has pinged again after failing to open
    bool awaits_ping = false;
    std::map<RailPair, Error> failures{};  ///< until it is opened
    Refusals refusals{};
    std::list<Dial> dials{};
    Subscription dial_timer{};
  };

  // connect.cpp.
  void begin(Line& line);
  void keep_lanes(Line& line, std::span<const RailPair> wanted);
  Deadline dial_if_due(Line& line, RailPair rails);
  void start(Dial& dial, Trunk& trunk, const std::shared_ptr<SessionHost>& worker,
             Function<void(Result<pmd::Connection>)> on_done);
  void on_dialled(Line& line, Dial& dial, Result<pmd::Connection> connection);
  void note_refusal(Line& line, RailPair rails, const Error& refusal);
  Deadline release_connected(Line& line);
  void give_up(Line& line);
  void report_failure(Line& line);

  // upkeep.cpp.
  void review(Line& line);
  void review(Trunk& trunk);
  void refresh(Trunk& trunk);
  /// Makes sure that a connector has a lane, in case its peer has work.
  void rouse(Line& line, bool peer_asked);
  /// Reviews every line that this concerns.
  void note_failure(Line& line, Pair& pair, const Error& failure);
  void on_peer_has_no_lane(Line& line);
  void end_for_want_of_lanes(Line& line);

  // switchboard.cpp.
  Line* find(const SessionCore& session);
  const std::shared_ptr<Trunk>& trunk_of(Peer& peer);
  Result<Line*> line_for(const std::shared_ptr<Trunk>& trunk, const Ticket& ticket);
  Result<unsigned> choose_worker(const Ticket& ticket);
  void hand_over(Line& line, const Ticket& ticket, RailPair rails, const RailPort& port,
                 std::unique_ptr<pmd::Lane> lane);
  static void unplug(Line& line);
  static void end(const SessionRef& session, const Error& reason);
  /// Once its lanes have closed, or after `grace`.
  void end_soon(Line& line, const Error& reason, Duration grace);
  void end_as_closed(Line& line);
  [[nodiscard]] Status check_limits() const;

  Parts parts_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Trunk>> trunks_;  ///< by `key_of`
  std::unordered_map<const SessionCore*, Line> lines_;
  std::uint64_t last_peer_id_ = 0;
  std::uint64_t last_lane_id_ = 0;
  unsigned next_worker_ = 0;
  bool refusing_ = false;
};

/// How a slow path answers a probe, which asks for no lane.
inline constexpr Errc alive_refusal = Errc::rejected;

}  // namespace railyard
