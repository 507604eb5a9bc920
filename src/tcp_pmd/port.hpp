#pragma once

#include <unordered_map>

#include "pmd/port.hpp"
#include "tcp_pmd/lane.hpp"

namespace railyard::tcp {

/// A worker's connections on one rail. While only one or two are in use it reads them directly,
/// which saves the call to epoll in front of every message.
class Port final : public pmd::Port {
 public:
  static Result<std::shared_ptr<pmd::Port>> open();
  explicit Port(Fd epoll) : epoll_(std::move(epoll)) {}

  pmd::Lane& attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) override;
  std::size_t poll(Deadline now) override;
  [[nodiscard]] int fd() const override { return epoll_.get(); }
  bool prepare_wait() override;

  // For its lanes.
  BlockPool& blocks() { return blocks_; }
  /// Gives the lane a turn soon, whatever its socket says.
  void schedule(Lane& lane) {
    if (!List<Lane, Due>::is_listed(lane)) {
      due_.push_back(lane);
    }
  }
  void note_traffic(Lane& lane) { stirred_.push_back(lane); }

 private:
  void update_active(Deadline now);
  /// False if there are too many of them.
  bool schedule_active();
  void scan(Deadline now);
  void retire(Lane& lane);

  Fd epoll_;
  BlockPool blocks_;
  List<Lane, Due> due_;
  List<Lane, Active> stirred_;  ///< had traffic since the last poll began
  List<Lane, Active> active_;   ///< had traffic lately; the longest silent comes first
  Deadline next_scan_{};
  Deadline active_at_{};
  std::unordered_map<const Lane*, std::unique_ptr<pmd::Lane>> lanes_;
};

}  // namespace railyard::tcp
