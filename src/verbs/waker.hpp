#pragma once

#include <atomic>
#include <memory>

#include <railyard/result.hpp>

#include "base/fd.hpp"
#include "base/immovable.hpp"

namespace railyard::verbs {

/// Lets any thread make a port's worker look for news, and has the descriptor that it sleeps on.
class Waker : Immovable {
 public:
  static Result<std::shared_ptr<Waker>> create();

  void wake();
  /// Makes `fd` readable whenever `watched` is. A negative one is ignored.
  Status watch(int watched) const;
  void unwatch(int watched) const;

  [[nodiscard]] bool woken() const { return woken_.load(std::memory_order_relaxed); }
  /// What was done before `wake` is visible after this.
  void acknowledge() { woken_.exchange(false); }

  [[nodiscard]] int fd() const { return epoll_.get(); }
  /// Makes `fd` unreadable until the next `wake`.
  void clear_fd() const;

 private:
  std::atomic<bool> woken_ = false;
  Fd event_fd_;
  Fd epoll_;
};

}  // namespace railyard::verbs
