#pragma once

#include <unordered_map>

#include "base/counter.hpp"
#include "efa_pmd/lane.hpp"

namespace railyard::efa {

/// A worker's two queue pairs, which all its peers share: one for frames, and the door for copies.
/// A frame's immediate data is a random token that names its lane, so it needs no header of the
/// driver's, and one from an earlier run or lane is dropped.
class Port final : public pmd::Port {
 public:
  static Result<std::shared_ptr<pmd::Port>> open(const std::shared_ptr<const Nic>& nic,
                                                 const pmd::PortSpec& spec);
  Port(std::shared_ptr<const Nic> nic, MessageQueue queue, unsigned send_buffers,
       std::shared_ptr<Mailroom> mailroom);
  ~Port() override;

  pmd::Lane& attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) override;
  std::size_t poll(Deadline now) override;
  [[nodiscard]] int fd() const override { return queue_.srd->fd() < 0 ? -1 : mailroom_->fd(); }
  bool prepare_wait() override;
  [[nodiscard]] std::uint64_t stray_frames() const override { return stray_frames_.get(); }

  // For the slow path.

  [[nodiscard]] QueueAddress address() const { return queue_.srd->address(); }
  [[nodiscard]] const std::shared_ptr<Mailroom>& mailroom() const { return mailroom_; }
  [[nodiscard]] const std::shared_ptr<Door>& door() const { return door_; }

 private:
  friend class Lane;

  struct Member {
    std::unique_ptr<Lane> lane;
    // What came before the lane was attached.
    std::vector<Completion> frames;
    std::vector<Notice> notices;
  };

  /// Has the lane tended at the end of this poll, or in the next.
  void attend(Lane& lane) {
    due_.push_back(lane);
    tend_at_ = {};
  }
  void attend_all() { wake_at_ = tend_at_ = {}; }

  // datapath.cpp
  void handle(const Completion& completion, Deadline now);
  void receive(const Completion& completion);

  // port.cpp
  void receive_unusual(const Completion& completion);
  std::size_t read_mail();
  std::size_t tend_lanes(Deadline now, bool caught_up);
  /// After a request has failed locally.
  void check_queue(const Error& failure);

  // copies.cpp
  /// Takes note if another thread has replaced the door.
  void catch_up(const Door::Access& access);
  std::size_t poll_copies(Deadline now);
  /// Stops the copies of lanes that are closing. The others' get a moment to finish first.
  void replace_door_soon(Deadline now);
  void replace_door_if_ready(Deadline now);

  std::shared_ptr<const Nic> nic_;
  FramePool frames_;
  CopyPool copies_;
  std::unordered_map<std::uint32_t, Member> members_;  ///< by token
  /// After the lanes, so that it goes before their address handles.
  MessageQueue queue_;
  std::shared_ptr<Mailroom> mailroom_;
  Completions completions_{};
  std::span<const Completion> fetched_;  ///< by `prepare_wait`
  std::optional<Error> broken_;

  List<Lane> due_;
  List<Lane> waiting_;  ///< for `wake_at_`, or for room that another lane frees
  Deadline wake_at_ = no_deadline;
  Deadline tend_at_ = no_deadline;
  Deadline last_poll_{};
  std::vector<std::uint32_t> just_attached_;

  std::shared_ptr<Door> door_;
  std::uint64_t door_generation_ = 1;
  List<CopyRequest> copies_in_flight_;
  unsigned door_places_;
  bool short_of_places_ = false;
  Completions copy_completions_{};
  std::span<const Completion> fetched_copies_;
  Deadline replace_door_by_ = no_deadline;
  Counter stray_frames_;
};

}  // namespace railyard::efa
