#include "eth_pmd/control_thread.hpp"

#include <rte_lcore.h>
#include <rte_timer.h>

#include "lcore/eal.hpp"
#include "lcore/thread.hpp"

namespace railyard::eth {
namespace {

constexpr Duration timer_resolution = std::chrono::milliseconds(100);

}  // namespace

std::future<Status> ControlThread::run(Function<Status()> task) {
  const std::lock_guard lock(mutex_);
  result_ = {};
  if (!thread_.joinable()) {
    auto thread = start_thread("railyard-eth", library_cpus(), [this] { serve(); });
    if (!thread) {
      result_.set_value(thread.error());
      return result_.get_future();
    }
    thread_ = std::move(*thread);
  }
  task_ = std::move(task);
  changed_.notify_one();
  return result_.get_future();
}

void ControlThread::run_timers(bool wanted) {
  const std::lock_guard lock(mutex_);
  runs_timers_ = wanted;
  changed_.notify_one();
}

void ControlThread::serve() {
  const bool is_lcore = rte_thread_register() == 0;
  for (std::unique_lock lock(mutex_);;) {
    if (const Function<Status()> task = std::exchange(task_, {})) {
      lock.unlock();
      const Status status = task();
      lock.lock();
      result_.set_value(status);
    } else if (runs_timers_ && is_lcore) {
      rte_timer_manage();  // It does nothing unless a driver has set timers up.
      changed_.wait_for(lock, timer_resolution);
    } else {
      changed_.wait(lock);
    }
  }
}

}  // namespace railyard::eth
