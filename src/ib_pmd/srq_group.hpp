#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/counter.hpp"
#include "ib_pmd/lane.hpp"

namespace railyard::ib {

/// A port's lanes of one kind, RC or XRC, and the queues that they share. The two kinds cannot
/// share a receive queue, and mlx5's completions do not say which one they took from.
///
/// A bay learns of a lane before it can receive, and holds a queue pair until it is drained. So no
/// completion names a stranger or a reused number. Its per-message code is in datapath.cpp.
class SrqGroup : Immovable {
 public:
  static Result<std::unique_ptr<SrqGroup>> create(const Queues::Spec& spec);
  explicit SrqGroup(std::shared_ptr<Queues> queues);
  ~SrqGroup();

  Lane& attach(std::unique_ptr<Lane> lane, pmd::LaneUser& user);
  /// Follows what has happened to the lanes outside `poll`. Returns how much work that was.
  std::size_t check_state(Deadline now);
  std::size_t poll(Deadline now);
  bool prepare_wait();

  // For the slow path.

  [[nodiscard]] const std::shared_ptr<Queues>& queues() const { return queues_; }
  std::shared_ptr<LaneShared> add_lane(std::uint32_t token);
  void add_qp(std::shared_ptr<ConnectedQp> qp);
  [[nodiscard]] std::uint64_t stray_frames() const { return stray_frames_.get(); }

 private:
  /// A queue pair that completes here.
  struct QpEntry : ListHook<> {
    enum class Stage : std::uint8_t {
      running,
      ending_receives,  ///< stopped; the device may still complete a receive
      awaiting_marker,
    };

    std::shared_ptr<ConnectedQp> qp;
    Stage stage = Stage::running;
    Deadline stage_ends{};
  };

  struct LaneEntry {
    Lane* receiving = nullptr;        ///< until this is set, its frames are kept
    std::uint64_t last_sequence = 0;  ///< that of the buffer of its latest frame
    std::shared_ptr<LaneShared> shared;
    std::unique_ptr<Lane> lane;
  };

  void fetch_completions();
  void handle(const Completion& completion);
  void handle_send(const Completion& completion);
  void handle_unusual_receive(const Completion& completion);

  void adopt_pending();
  QpEntry* find_qp(std::uint32_t qp_num);
  std::size_t check_lanes();
  std::size_t drain(Deadline now, bool queue_is_empty);
  std::size_t end_lanes(Deadline now, bool queue_is_empty);
  void reclaim_buffers();

  std::shared_ptr<Queues> queues_;
  SendPool send_pool_;
  ReceivePool receive_pool_;
  std::array<Completion, 32> completions_{};
  unsigned fetched_ = 0;
  bool may_have_lost_buffers_ = false;

  std::unordered_map<std::uint32_t, QpEntry> qps_;      ///< by queue pair number
  std::unordered_map<std::uint32_t, LaneEntry> lanes_;  ///< by token
  List<QpEntry> draining_;
  List<Lane> closing_;
  /// They have ended, and wait for completions on a queue pair that lives on.
  List<Lane> lingering_;
  /// Frames of lanes that are not attached yet.
  std::vector<Completion> early_frames_;

  std::mutex pending_mutex_;
  std::vector<std::shared_ptr<ConnectedQp>> pending_qps_;
  std::vector<std::shared_ptr<LaneShared>> pending_lanes_;
  Counter stray_frames_;
};

}  // namespace railyard::ib
