#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

#include "base/immovable.hpp"

namespace railyard::eth {

/// The thread that starts and resets one port, which can take seconds. A driver such as ena puts
/// its watchdog on the lcore that starts it, and leaves it to the application to run the timers
/// there, so this thread is an lcore of its own. Like its port, it is never destroyed.
class ControlThread : Immovable {
 public:
  /// The result of one task must be taken before the next is given.
  std::future<Status> run(Function<Status()> task);
  /// Once this has returned from turning them off, the application may clean EAL up.
  void run_timers(bool wanted);

 private:
  [[noreturn]] void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  Function<Status()> task_;
  std::promise<Status> result_;
  bool runs_timers_ = false;
  std::jthread thread_;
};

}  // namespace railyard::eth
