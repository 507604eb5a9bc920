#pragma once

#include <atomic>
#include <memory>

#include <railyard/result.hpp>

#include "base/fd.hpp"
#include "base/immovable.hpp"

namespace railyard::ib {

/// Lets any thread tell a port's worker to look over its lanes, and is what that worker sleeps on.
class Bell : Immovable {
 public:
  static Result<std::shared_ptr<Bell>> create();

  void ring();
  /// Makes `fd` readable whenever `watched` is.
  Status watch(int watched) const;

  [[nodiscard]] bool rung() const { return rung_.load(std::memory_order_relaxed); }
  /// What was done before `ring` is visible after this.
  void answer() { rung_.exchange(false); }

  [[nodiscard]] int fd() const { return epoll_.get(); }
  /// Makes `fd` unreadable until the next `ring`.
  void clear_fd() const;

 private:
  std::atomic<bool> rung_ = false;
  Fd signal_;
  Fd epoll_;
};

}  // namespace railyard::ib
