#pragma once

#include "connect/connector.hpp"

namespace railyard {

/// The slow path's side of one session. It hands lanes to the session's worker, tells the worker
/// what each is worth as the health of the paths changes, and ends a session that has none.
class SessionRecord : public std::enable_shared_from_this<SessionRecord>, Immovable {
 public:
  struct Lane {
    [[nodiscard]] bool serves() const {
      return config.admin_state == LaneConfig::AdminState::serve;
    }

    RailPair rails{};
    unsigned index = 0;  ///< among the session's lanes on these rails
    LaneConfig config{};
    std::uint64_t id = 0;  ///< unique in the node, whereas a `LaneId` is unique for one peer
    std::shared_ptr<LaneCounters> counters{};
    Deadline opened_at{};
    bool encrypted = false;
    std::optional<Deadline> first_answer{};
    std::optional<Error> failure{};  ///< if the slow path is closing it, and its rails are to blame
  };

  /// What `make_room` has last seen of the session's traffic.
  struct Usage {
    Deadline seen_at{};
    std::uint64_t new_bytes = 0;
    std::uint64_t total_bytes = 0;
  };

  SessionRecord(ConnectContext& context, SessionRef session, std::uint16_t peer_worker)
      : context_(context), session_(std::move(session)), peer_worker_(peer_worker) {}

  [[nodiscard]] const SessionRef& session() const { return session_; }
  [[nodiscard]] const WorkerCore& worker() const;
  /// Null until the session has joined a peer.
  [[nodiscard]] PeerState* peer_state() const { return peer_state_.get(); }
  [[nodiscard]] std::uint32_t number() const { return number_; }
  [[nodiscard]] std::uint16_t peer_worker() const { return peer_worker_; }
  /// The same at both ends, and different for each session, so that they spread over equal rails.
  [[nodiscard]] std::uint32_t turn() const;
  [[nodiscard]] const std::map<LaneId, Lane>& lanes() const { return lanes_; }
  /// Whether the reason for the session's end has been decided.
  [[nodiscard]] bool ending() const { return end_reason_.has_value(); }
  [[nodiscard]] NodeStatus::Lane status_of(const Lane& lane) const;

  /// Makes this side the one that connects the session's lanes.
  void connect(std::shared_ptr<PeerEntry> entry, const RailFilter& filter);
  void join(std::shared_ptr<PeerState> peer_state, std::uint32_t number);
  /// The session is down. With `tell_peer`, the peer may not know that yet.
  void leave(bool tell_peer);
  void set_peer_worker(std::uint16_t index) { peer_worker_ = index; }

  /// Hands a connected lane to the session's worker.
  void add_lane(const Ticket& ticket, RailPair rails, const RailPort& port,
                std::unique_ptr<pmd::Lane> lane);
  /// Brings the lanes into line with the health of the paths, and has missing ones connected.
  void review();
  /// Makes sure that a connector has a working lane, in case its peer has work for it.
  void ensure_lane(bool peer_asked);

  // Reports from the session's worker, which `SessionControl` describes.

  void on_answer(LaneId id);
  void on_stalled(LaneId id, Duration silence);
  void on_silent(Duration silence);
  void on_bulk();
  void on_busy(LaneId id);
  void on_closed(LaneId id, const std::optional<Error>& reported);
  void park();
  void reopen();
  void serve_gpus(const Gpus& gpus);

  // Reports from discovery.

  void on_peer_has_no_lane();
  void on_peer_closed();
  /// With `timed_out`, the peer fell silent. Otherwise it is known to have gone.
  void on_peer_lost(const Error& reason, bool timed_out);

  // For `make_room`.

  Usage& usage() { return usage_; }
  struct RoomWait {
    std::weak_ptr<SessionRecord> victim;  ///< the last that was evicted for this session's sake
    unsigned fruitless_tries = 0;         ///< in a row, with no lane in the way
  };
  RoomWait& room_wait() { return room_wait_; }
  [[nodiscard]] bool may_be_evicted() const;
  [[nodiscard]] bool is_being_evicted() const;
  /// Has the connector park the session, whether or not it is idle.
  void evict();

  /// Ends the session once its lanes have closed, or else after `grace`.
  void end_soon(const Error& reason, Duration grace);
  /// Ends the session at once, although its peer may still be there.
  void abort(const Error& reason);

 private:
  /// Whether the session has work and no lane that answers, and for longer than `peer-timeout`.
  enum class Need : std::uint8_t { none, waiting, overdue };

  [[nodiscard]] LaneConfig config_for(RailPair rails) const;
  bool is_cut_short_again(const Lane& lane, bool hung_up);
  void tell_of_stall();
  void send_config(LaneId id, const LaneConfig& config) const;
  void close_lane(LaneId id);
  void set_end_reason(const Error& reason);
  void end() const;
  void end_for_want_of_lanes();

  ConnectContext& context_;
  SessionRef session_;
  std::shared_ptr<PeerState> peer_state_;
  std::uint32_t number_ = 0;
  std::uint16_t peer_worker_;
  bool parked_ = false;  ///< the session is idle, and has given up its lanes
  Need need_ = Need::none;
  Deadline need_began_{};
  Deadline told_of_stall_at_{};
  Deadline cut_short_at_ = no_deadline;  ///< when a lane first ended early, since it last parked
  std::map<LaneId, Lane> lanes_;
  Usage usage_;
  RoomWait room_wait_;
  std::uint64_t last_evicted_lane_ = 0;  ///< its `id`
  Subscription eviction_timer_;
  std::optional<Error> end_reason_;
  Subscription end_timer_;
  std::unique_ptr<Connector> connector_;  ///< null on the side that accepted the session
};

}  // namespace railyard
