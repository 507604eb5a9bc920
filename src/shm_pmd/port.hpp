#pragma once

#include <memory>
#include <unordered_map>

#include "pmd/port.hpp"
#include "shm_pmd/lane.hpp"

namespace railyard::shm {

/// Polls the rings of its active lanes, and hears of the parked ones through their sockets.
class Port final : public pmd::Port {
 public:
  static Result<std::shared_ptr<pmd::Port>> open();
  Port(Fd epoll, Fd doorbell_file, std::shared_ptr<Doorbell> doorbell);

  pmd::Lane& attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) override;
  std::size_t poll(Deadline now) override;
  [[nodiscard]] int fd() const override { return epoll_.get(); }
  bool prepare_wait() override;

  /// Has `lane` polled until it is quiet again.
  void activate(Lane& lane);

  // The slow path uses these for handshakes.
  [[nodiscard]] const Fd& doorbell_file() const { return doorbell_file_; }
  [[nodiscard]] const std::shared_ptr<Doorbell>& doorbell() const { return doorbell_; }

 private:
  void handle_events(Deadline now);
  void drain_sockets();
  void park_quiet_lanes();
  void park(List<Lane>& lanes);
  void retire(Lane& lane);

  const Fd epoll_;
  const Fd doorbell_file_;
  const std::shared_ptr<Doorbell> doorbell_;
  List<Lane> active_;
  Deadline next_sweep_{};
  bool waited_ = false;
  std::unordered_map<const Lane*, std::unique_ptr<pmd::Lane>> lanes_;
};

}  // namespace railyard::shm
