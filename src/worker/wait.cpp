#include "worker/wait.hpp"

#include <algorithm>
#include <thread>

namespace railyard {
namespace {

constexpr auto nap = std::chrono::microseconds(500);

}  // namespace

Wait::Wait(const SessionHost* host) : host_(host) {}

void Wait::finish() {
  // Even the notification is under the lock, since the waiter destroys this as soon as it can take
  // it.
  const std::lock_guard lock(mutex_);
  finished_ = true;
  changed_.notify_one();
}

bool Wait::until_finished(Deadline limit) {
  if (workers_.size() == 1 && workers_.front()->host().get() == host_) {
    // The callback can come only from this poll, so there is no need to look up now and then.
    while (!finished_ && workers_.front()->may_poll()) {
      workers_.front()->poll_or_sleep(no_deadline);
    }
  }
  while (!finished_ && std::ranges::any_of(workers_, &WorkerCore::may_poll) &&
         Clock::now() < limit) {
    pause();
  }
  std::unique_lock lock(mutex_);
  const auto has_finished = [this] { return finished_.load(); };
  if (limit != no_deadline) {
    return changed_.wait_until(lock, limit, has_finished);
  }
  changed_.wait(lock, has_finished);
  return true;
}

void Wait::pause() {
  std::erase_if(workers_, [](const auto& worker) { return !worker->may_poll(); });
  std::size_t work = 0;
  for (const auto& worker : workers_) {
    work += worker == workers_.front() ? 0 : worker->poll();
  }
  if (workers_.empty()) {
    std::this_thread::sleep_for(nap);
  } else {
    workers_.front()->poll_or_sleep(work == 0 ? after(nap) : Deadline{});
  }
}

}  // namespace railyard
