#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include <railyard/function.hpp>

#include "base/immovable.hpp"

namespace railyard {

/// Makes, in order, the calls on one device that may wait for its running kernels. A kernel may run
/// for hours, or until a worker has served it, so neither a poll nor the shared background threads
/// can make them. The thread exists only while it has work. Any thread may use it.
class DeviceThread : public std::enable_shared_from_this<DeviceThread>, Immovable {
 public:
  /// The task is also destroyed there, with all that it owns.
  void post(Function<void()> task);
  /// Returns when the thread has nothing to do.
  void wait();

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable ended_;
  std::deque<Function<void()>> tasks_;
  bool running_ = false;
};

}  // namespace railyard
