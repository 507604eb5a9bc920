#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "base/fd.hpp"
#include "efa_pmd/address_handles.hpp"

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

/// Carries events from other threads to a port, and has the descriptor on which its worker sleeps.
class PortInbox : Immovable {
 public:
  static Result<std::shared_ptr<PortInbox>> create();

  void post(LaneEvent event);
  /// Makes `fd` readable whenever `watched` is. A negative one is ignored.
  Status watch(int watched) const;
  void forget(int watched) const;

  // For the worker.

  [[nodiscard]] bool has_events() const { return has_events_.load(std::memory_order_relaxed); }
  std::vector<LaneEvent> take();
  [[nodiscard]] int fd() const { return epoll_.get(); }
  /// Makes `fd` unreadable until the next event, or until `wait` has passed. Check `has_events`
  /// afterwards.
  void prepare_wait(std::optional<Duration> wait);

 private:
  std::atomic<bool> has_events_ = false;
  std::mutex mutex_;
  std::vector<LaneEvent> events_;
  Fd event_fd_;
  Fd timer_fd_;
  bool timer_is_set_ = false;
  Fd epoll_;
};

}  // namespace railyard::efa
