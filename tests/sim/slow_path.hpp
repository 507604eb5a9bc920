#pragma once

#include <set>

#include "connect/path.hpp"
#include "discovery/peer_activity.hpp"
#include "rails/plan.hpp"
#include "sim/process.hpp"

namespace railyard::sim {

/// Stands in for a node's connection manager, with the real health and the real plan. It hears of
/// things late, and its discovery channel is slow but never lost.
class SlowPath final : public SessionControl {
 public:
  SlowPath(World& world, Fabric& fabric, Process& process);
  static void introduce(SlowPath& one, SlowPath& other);

  /// The number is also the greeting.
  Session connect(std::uint32_t number);
  void on_rails_changed();
  /// Discovery has given up on the peer, as far as this session goes.
  void declare_dead(std::uint32_t number);
  /// Takes the session's lanes, whatever is on them, as a NIC's shortage of queue pairs does.
  void evict(std::uint32_t number);
  /// The session ends without a word to the peer.
  void kill(std::uint32_t number);

  /// Whether this side has no such session, or none any more.
  [[nodiscard]] bool is_gone(std::uint32_t number) const;
  /// Whether the session has said that it has work which only its peer can end.
  [[nodiscard]] bool awaits_peer(std::uint32_t number) const {
    return lines_.contains(number) && lines_.at(number).activity->awaited();
  }
  /// Whether something is under way that would end a session or fence a lane if it lasted.
  [[nodiscard]] bool is_waiting() const;
  /// Whether every lane of the plan works at both ends, and its rails are trusted again.
  [[nodiscard]] bool has_recovered() const;
  /// How many lanes it has been given, and how often it has blamed a path.
  [[nodiscard]] std::pair<unsigned, unsigned> lanes_and_failures() const {
    return {lanes_opened_, failures_};
  }

  void on_answer(SessionRef session, LaneId lane) override;
  void on_stalled(SessionRef session, LaneId lane, Duration silence) override;
  void on_silent(SessionRef session, Duration silence) override;
  void on_bulk(SessionRef session) override;
  void on_busy(SessionRef session, LaneId lane) override;
  void on_closed(SessionRef session, LaneId lane, std::optional<Error> failure) override;
  void park(SessionRef session) override;
  void reopen(SessionRef session) override;
  void serve_gpus(SessionRef /*session*/, const Gpus& /*gpus*/) override {}
  void forget(SessionRef session, bool tell_peer) override;

 private:
  struct Slot {
    RailPair rails{};
    std::uint16_t index = 0;

    auto operator<=>(const Slot&) const = default;
  };

  struct LaneRecord {
    RailPair rails{};
    std::uint16_t index = 0;
    LaneConfig config{};
    bool answered = false;
    Deadline first_answer{};
  };

  struct Line {
    std::uint32_t number = 0;
    std::optional<SessionRef> session{};
    bool dials = false;
    bool parked = false;
    bool spread = false;
    unsigned extra_standbys = 0;
    bool busy = false;
    bool needs_lane = false;
    bool ending = false;
    bool silenced = false;
    std::uint64_t peer_incarnation = 0;
    std::map<LaneId, LaneRecord> lanes{};
    std::set<Slot> dialling{};
    Deadline next_review = no_deadline;
    std::shared_ptr<PeerActivity> activity = std::make_shared<PeerActivity>();
  };

  /// Runs `task` on the session's line, after what the worker has said before.
  template <class Task>
  void hear(const SessionRef& session, Task task);
  void signal_peer(Function<void()> task);
  Line& line_of(std::uint32_t number);

  void refresh(const std::vector<Rail>& rails, pmd::RailInfo Path::* side);
  [[nodiscard]] std::vector<RailPair> wanted(const Line& line) const;
  void review();
  void review(Line& line);
  void on_peer_has_no_lane(Line& line);
  void dial_if_due(Line& line, Slot slot);
  void knock(Line& line, Slot slot);
  void on_dial_failed(Line& line, Slot slot, Duration wait);
  void hand_over(Line& line, Slot slot, const std::shared_ptr<End>& end);
  void close_lane(const Line& line, LaneId id, LaneRecord& lane);
  void note_failure(Path& pair);
  void end(Line& line, Errc reason, Duration grace);
  void await(std::unique_ptr<Revocation> revocation, Deadline give_up);

  World& world_;
  Fabric& fabric_;
  Process& process_;
  SlowPath* peer_ = nullptr;
  Duration delay_;
  Deadline last_heard_{};
  Deadline last_told_{};
  std::map<RailPair, Path> pairs_;
  std::map<std::uint32_t, Line> lines_;
  LaneId last_lane_;
  unsigned revocations_ = 0;
  unsigned lanes_opened_ = 0;
  unsigned failures_ = 0;
  bool checksums_;
};

}  // namespace railyard::sim
