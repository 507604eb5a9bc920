#pragma once

#include <unordered_map>

#include "pmd/port.hpp"
#include "tcp_pmd/lane.hpp"

namespace railyard::tcp {

/// A worker's connections on one rail. A lane is *active* if it has had traffic lately. While at
/// most two are, every poll reads them directly, which saves a call to epoll before each message.
/// If such a lane stays busy it is *busy-polled*: it leaves the epoll set, whose callback would
/// delay each arrival, and it keeps its buffers.
class Port final : public pmd::Port {
 public:
  static Result<std::shared_ptr<pmd::Port>> open();
  explicit Port(Fd epoll) : epoll_(std::move(epoll)) {}

  pmd::Lane& attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) override;
  std::size_t poll(Deadline now) override;
  [[nodiscard]] int fd() const override { return epoll_.get(); }
  bool prepare_wait() override;

  // The rest is for its lanes.
  BlockPool& blocks() { return blocks_; }
  /// Serves the lane soon, whether or not its socket is ready.
  void schedule(Lane& lane) {
    if (!List<Lane, Scheduled>::is_listed(lane)) {
      scheduled_.push_back(lane);
    }
  }
  void note_traffic(Lane& lane) { just_active_.push_back(lane); }
  /// Returns the lane to the epoll set, if it is busy-polled.
  void stop_busy_polling(Lane& lane);

 private:
  void update_active(Deadline now);
  /// Schedules the active lanes, or returns false if there are too many to read directly.
  bool schedule_active();
  void start_busy_polling(Lane& lane);
  void stop_all_busy_polling();
  /// Schedules the lanes that epoll reports.
  void check_epoll(Deadline now);
  void destroy(Lane& lane);

  Fd epoll_;
  BlockPool blocks_;
  List<Lane, Scheduled> scheduled_;
  List<Lane, Active> just_active_;  ///< These have had traffic since the last poll began.
  List<Lane, Active> active_;       ///< The one that has been silent longest comes first.
  List<Lane, BusyPolled> busy_polled_;
  std::size_t watched_ = 0;  ///< How many lanes are in the epoll set.
  Deadline next_epoll_check_{};
  Deadline active_at_{};
  std::unordered_map<const Lane*, std::unique_ptr<pmd::Lane>> lanes_;
};

}  // namespace railyard::tcp
