#pragma once

#include "ib_pmd/bay.hpp"
#include "pmd/port.hpp"

namespace railyard::ib {

/// A worker's two bays. Each is opened when its first lane is, since it pins megabytes.
class Port final : public pmd::Port {
 public:
  /// `spec.xrc` is the rail's domain, if it has one. Without it, the RC bay is opened at once.
  static Result<std::shared_ptr<Port>> create(Queues::Spec spec);
  explicit Port(Queues::Spec spec) : spec_(std::move(spec)) {}

  pmd::Lane& attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) override;
  std::size_t poll(Deadline now) override;
  [[nodiscard]] int fd() const override { return spec_.bell->fd(); }
  bool prepare_wait() override;
  [[nodiscard]] std::uint64_t stray_frames() const override;

  /// For the slow path.
  Result<Bay*> bay(Transport transport);

 private:
  std::size_t review(Deadline now);

  const Queues::Spec spec_;
  std::array<Bay*, 2> polled_{};  ///< the worker's view of `opened_`
  std::array<std::atomic<Bay*>, 2> opened_{};
  std::array<std::unique_ptr<Bay>, 2> bays_;
};

}  // namespace railyard::ib
