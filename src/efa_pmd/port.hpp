#pragma once

#include <unordered_map>

#include "base/counter.hpp"
#include "efa_pmd/lane.hpp"
#include "efa_pmd/message_queue.hpp"

namespace railyard::efa {

/// A worker's two queue pairs, which all its peers share: one for frames, and one for RDMA. A
/// frame's immediate data is a random token that names its lane. So a frame needs no header of the
/// driver's, and one from an earlier run or lane is dropped.
class Port final : public pmd::Port {
 public:
  static Result<std::shared_ptr<pmd::Port>> open(const std::shared_ptr<const Nic>& nic,
                                                 const pmd::PortSpec& spec,
                                                 std::shared_ptr<Inbox> slow_path);
  Port(std::shared_ptr<const Nic> nic, MessageQueue queue, std::shared_ptr<PortInbox> inbox);
  ~Port() override;

  pmd::Lane& attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) override;
  std::size_t poll(Deadline now) override;
  [[nodiscard]] int fd() const override { return queue_.srd->fd() < 0 ? -1 : waker_.fd(); }
  bool prepare_wait() override;
  [[nodiscard]] std::uint64_t stray_frames() const override { return stray_frames_.get(); }

  // For the slow path.

  [[nodiscard]] QueueAddress address() const { return queue_.srd->address(); }
  [[nodiscard]] const std::shared_ptr<PortInbox>& inbox() const { return inbox_; }
  [[nodiscard]] const std::shared_ptr<RdmaQp>& rdma_qp() const { return rdma_qp_; }

 private:
  friend class Lane;

  struct LaneEntry {
    std::unique_ptr<Lane> lane;
    // What came before the lane was attached.
    std::vector<Completion> frames;
    std::vector<LaneEvent> events;
  };

  /// Has the lane serviced at the end of this poll, or in the next.
  void schedule(Lane& lane) {
    due_.push_back(lane);
    service_at_ = {};
  }
  void schedule_all() { wake_at_ = service_at_ = {}; }
  /// Frees the ready lane's buffer for another lane. That waits for a poll, since until then the
  /// buffer may hold a claim.
  void recall_ready_room() {
    if (ready_lane_ != nullptr) {
      ready_room_recalled_ = true;
      service_at_ = {};
    }
  }

  void receive(const Completion& completion);
  void receive_unusual(const Completion& completion);
  std::size_t handle_events();
  std::size_t service_lanes(Deadline now, bool caught_up);
  /// Gives up if a request's local failure has stopped the queue pair for frames.
  void check_queue(const Error& failure);
  /// Fails every lane, now and from now on.
  void give_up(const Error& failure);

  /// Requeues the copies in flight if another thread has replaced the RDMA queue pair.
  void catch_up(const RdmaQp::Access& access);
  std::size_t poll_copies(Deadline now);
  /// Stops the copies of closing lanes. Those of other lanes get a moment to finish first.
  void replace_rdma_qp_soon(Deadline now);
  void replace_rdma_qp_if_ready(Deadline now);

  std::shared_ptr<const Nic> nic_;
  /// It has at most one buffer for each entry of the send queue, so that the queue is never full.
  verbs::SendPool<SendBuffer> frames_;
  /// One lane keeps a buffer ready for its next frame. If all did, idle ones would empty the pool.
  Lane* ready_lane_ = nullptr;
  bool ready_room_recalled_ = false;
  CopyPool copies_;
  std::unordered_map<std::uint32_t, LaneEntry> lanes_;  ///< by token
  /// It comes after the lanes, so that it is destroyed before their address handles.
  MessageQueue queue_;
  std::shared_ptr<PortInbox> inbox_;
  verbs::Waker& waker_;
  std::size_t kept_frames_ = 0;  ///< for lanes that are not attached yet
  Completions completions_{};
  std::span<const Completion> fetched_;  ///< what `prepare_wait` has taken from the queue
  std::optional<Error> broken_;

  List<Lane> due_;
  List<Lane> waiting_;  ///< they wait for `wake_at_`, or for room that another lane frees
  Deadline wake_at_ = no_deadline;
  Deadline service_at_ = no_deadline;
  Deadline last_poll_{};
  std::vector<std::uint32_t> just_attached_;

  std::shared_ptr<RdmaQp> rdma_qp_;
  std::uint64_t rdma_qp_generation_ = 1;
  List<CopyRequest> copies_in_flight_;
  unsigned rdma_qp_slots_;
  bool short_of_slots_ = false;
  Completions copy_completions_{};
  std::span<const Completion> fetched_copies_;
  Deadline replace_rdma_qp_by_ = no_deadline;
  Counter stray_frames_;
};

}  // namespace railyard::efa
