#pragma once

#include "ib_pmd/srq_group.hpp"
#include "pmd/port.hpp"

namespace railyard::ib {

/// A worker's `SrqGroup`s for RC and XRC. Each opens with its first lane.
class Port final : public pmd::Port {
 public:
  /// `spec.xrc` is the rail's domain, if it has one. Without it, the RC group is opened at once.
  static Result<std::shared_ptr<Port>> create(Queues::Spec spec);
  explicit Port(Queues::Spec spec) : spec_(std::move(spec)) {}

  pmd::Lane& attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) override;
  std::size_t poll(Deadline now) override;
  [[nodiscard]] int fd() const override { return spec_.waker->fd(); }
  bool prepare_wait() override;
  [[nodiscard]] std::uint64_t stray_frames() const override;

  /// Opens the group if need be. Only the slow path calls this.
  Result<SrqGroup*> srq_group(Transport transport);

 private:
  std::size_t check_state(Deadline now);

  const Queues::Spec spec_;
  std::array<SrqGroup*, 2> polled_{};  ///< the worker's view of `opened_`
  std::array<std::atomic<SrqGroup*>, 2> opened_{};
  std::array<std::unique_ptr<SrqGroup>, 2> srq_groups_;
};

}  // namespace railyard::ib
