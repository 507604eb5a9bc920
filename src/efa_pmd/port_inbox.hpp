#pragma once

#include <mutex>
#include <vector>

#include "efa_pmd/address_handles.hpp"
#include "verbs/waker.hpp"

namespace railyard::efa {

/// What another thread tells a worker about one of its lanes.
struct LaneEvent {
  enum class Kind : std::uint8_t {
    created,  ///< frames may come before it is attached
    destroyed,
    handle,
    handle_recalled,
    rdma_qp,  ///< the peer holds a handle for this device, and copies go to `rdma_qp`
    rdma_qp_recalled,
    ended,
  };

  std::uint32_t token = 0;
  Kind kind{};
  AddressHandle handle{};
  QueueAddress rdma_qp{};
  std::optional<Error> reason{};
  Fin fin{};
};

/// Carries events from other threads to a port, and wakes its worker for them, or at a set time.
class PortInbox : Immovable {
 public:
  static Result<std::shared_ptr<PortInbox>> create();

  void post(LaneEvent event);
  [[nodiscard]] const std::shared_ptr<verbs::Waker>& waker() const { return waker_; }

  // For the worker.

  /// Also acknowledges the waker.
  std::vector<LaneEvent> take();
  /// Makes the waker's descriptor unreadable until it is woken, or until `wait` has passed.
  void prepare_wait(std::optional<Duration> wait);

 private:
  std::shared_ptr<verbs::Waker> waker_;
  std::mutex mutex_;
  std::vector<LaneEvent> events_;
  Fd timer_fd_;
  bool timer_is_set_ = false;
};

}  // namespace railyard::efa
