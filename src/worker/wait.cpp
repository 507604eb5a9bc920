#include "worker/wait.hpp"

#include <algorithm>
#include <thread>

namespace railyard {
namespace {

// Nothing tells a thread that the worker for which it waits has been detached.
constexpr auto look_for_detached_every = std::chrono::milliseconds(100);

}  // namespace

Wait::Wait(const SessionHost* host) : host_(host) {
  if (host == nullptr || host->owner().is_caller()) {
    return;
  }
  if (auto worker = host->worker.lock(); worker && worker->state() < WorkerCore::State::launched) {
    needed_.push_back(std::move(worker));
    yields_until_ = after(Idler::yield_after);
  }
}

Wait::Wait(const MemoryDomain& domain) {
  for (const auto& known : domain.workers) {
    if (auto worker = known.lock()) {
      needed_.push_back(std::move(worker));
    }
  }
}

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
  while (!finished_ && Clock::now() < limit) {
    step(limit);
  }
  const std::lock_guard lock(mutex_);
  return finished_;
}

void Wait::step(Deadline limit) {
  std::erase_if(workers_, [](const auto& worker) { return !worker->may_poll(); });
  const Deadline soon = std::min(limit, after(WorkerCore::nap));
  std::size_t work = 0;
  bool takes_turns = false;
  for (const auto& worker : needed_) {
    if (!worker->is_shared()) {
      continue;
    }
    takes_turns = true;
    if (worker->take_wanted()) {
      continue;
    }
    if (const WorkerCore::Borrow borrow{*worker}) {
      if (host_ != nullptr && workers_.empty()) {
        // From now on the callback can come only from this poll.
        worker->poll_or_sleep(finished_ ? Deadline{} : limit);
        return;
      }
      work += borrow.work() + worker->poll();
    }
  }
  for (const auto& worker : workers_) {
    work += worker == workers_.front() ? 0 : worker->poll();
  }
  if (!workers_.empty()) {
    workers_.front()->poll_or_sleep(work == 0 ? soon : Deadline{});
  } else if (!takes_turns) {
    sleep_until(needed_.empty() ? limit : std::min(limit, after(look_for_detached_every)));
  } else if (work == 0 && Clock::now() >= yields_until_) {
    sleep_until(soon);
  } else {
    std::this_thread::yield();  // The thread that has the worker may be about to give it up.
  }
}

void Wait::sleep_until(Deadline limit) {
  std::unique_lock lock(mutex_);
  const auto has_finished = [this] { return finished_.load(); };
  if (limit == no_deadline) {
    changed_.wait(lock, has_finished);
  } else {
    changed_.wait_until(lock, limit, has_finished);
  }
}

}  // namespace railyard
