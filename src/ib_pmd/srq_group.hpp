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

/// A port's lanes of one transport, RC or XRC, with the shared receive queue (SRQ) and completion
/// queue that serve them. The transports cannot share an SRQ, and mlx5's completions do not name
/// theirs. The worker owns it.
///
/// The group learns of a lane before that can receive, and holds a queue pair until it is drained.
/// So no completion names an unknown lane or a reused queue pair number.
class SrqGroup : Immovable {
 public:
  static Result<std::unique_ptr<SrqGroup>> create(const Queues::Spec& spec);
  explicit SrqGroup(std::shared_ptr<Queues> queues);
  ~SrqGroup();

  Lane& attach(std::unique_ptr<Lane> lane, pmd::LaneUser& user);
  /// Acts on what other threads have done to the lanes. Returns how much work that was.
  std::size_t check_state(Deadline now);
  std::size_t poll(Deadline now) {
    if (!queues_->direct()) {
      return poll_verbs(now);
    }
    const std::size_t count = queues_->completion_ring->empty() ? 0 : read_ring();
    if (has_upkeep()) [[unlikely]] {
      return finish_poll(now, count, count < poll_budget);
    }
    return count;
  }
  bool prepare_wait();

  // For the slow path.

  [[nodiscard]] const std::shared_ptr<Queues>& queues() const { return queues_; }
  std::shared_ptr<LaneShared> add_lane(std::uint32_t token);
  void add_qp(std::shared_ptr<ConnectedQp> qp);
  [[nodiscard]] std::uint64_t stray_frames() const { return stray_frames_.get(); }

 private:
  /// A queue pair whose requests complete here.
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
    std::uint32_t token = 0;
    Lane* receiving = nullptr;        ///< until this is set, its frames are kept
    std::uint64_t last_sequence = 0;  ///< of the buffer that held its latest frame
    std::shared_ptr<LaneShared> shared;
    std::unique_ptr<Lane> lane;
  };

  /// Null unless the lane is attached and takes its frames.
  LaneEntry* find_receiver(std::uint32_t token);
  LaneEntry*& cache_slot(std::uint32_t token) {
    return receiver_cache_[token / (token_flags + 1) % receiver_cache_.size()];
  }
  LaneEntry* cache_receiver(std::uint32_t token);
  /// Handles up to `poll_budget` entries of a direct queue that is not empty, and says how many.
  std::size_t read_ring();
  void decode_and_handle(const mlx5_cqe64& cqe);
  std::size_t poll_verbs(Deadline now);
  [[nodiscard]] bool has_upkeep() const {
    return !draining_.empty() || !closing_.empty() || !lingering_.empty() || send_room_.returned;
  }
  /// Drains queue pairs and closes lanes, after `count` completions. Returns the whole poll's work.
  std::size_t finish_poll(Deadline now, std::size_t count, bool caught_up);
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
  SendRoom send_room_;
  ReceiveQueue receives_;
  /// Tokens that are drawn in a row get different slots, so `lanes_` is rarely searched.
  std::array<LaneEntry*, 256> receiver_cache_{};

  // These three are only for verbs.
  std::array<Completion, poll_budget> completions_{};
  unsigned fetched_ = 0;
  bool may_have_lost_buffers_ = false;

  std::unordered_map<std::uint32_t, QpEntry> qps_;      ///< by queue pair number
  std::unordered_map<std::uint32_t, LaneEntry> lanes_;  ///< by token
  List<QpEntry> draining_;
  List<Lane> closing_;
  /// These lanes have ended, and wait for completions on a queue pair that lives on.
  List<Lane> lingering_;
  /// Frames of lanes that are not attached yet.
  std::vector<Completion> early_frames_;

  std::mutex pending_mutex_;
  std::vector<std::shared_ptr<ConnectedQp>> pending_qps_;
  std::vector<std::shared_ptr<LaneShared>> pending_lanes_;
  Counter stray_frames_;
};

}  // namespace railyard::ib
