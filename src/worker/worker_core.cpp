#include "worker/worker_core.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "base/fork.hpp"
#include "base/log.hpp"

namespace railyard {

/// A thread's workers. They are let go when it ends, so that a shutdown can take them over.
class WorkerCore::Attached : Immovable {
 public:
  static Attached& to_this_thread() {
    static thread_local Attached attached;
    return attached;
  }

  Attached() { existing = this; }
  ~Attached() {  // NOLINT(bugprone-exception-escape): only if memory has run out
    existing = nullptr;
    if (in_forked_child()) {
      std::construct_at(&workers);  // Forgets them: they are the parent's.
    }
    for (const auto& worker : std::exchange(workers, {})) {
      if (worker->host_->polling()) {
        continue;  // The process is exiting from inside a callback.
      }
      if (worker->stop_requested_) {
        worker->run();  // The node may have gone, and nobody else would.
      } else {
        worker->host_->abandon();
        worker->release();
      }
    }
    gone = true;
  }

  std::vector<std::shared_ptr<WorkerCore>> workers;
  /// A node with static storage is shut down after the main thread's list is destroyed.
  static thread_local inline bool gone = false;
  /// The thread's list if it has one, for use where making one is not safe.
  static thread_local inline Attached* existing = nullptr;
};

std::vector<std::shared_ptr<WorkerCore>> WorkerCore::of_this_thread() {
  return Attached::gone ? std::vector<std::shared_ptr<WorkerCore>>()
                        : Attached::to_this_thread().workers;
}

bool WorkerCore::in_callback() {
  return !Attached::gone &&
         std::ranges::any_of(Attached::to_this_thread().workers, [](const auto& worker) {
           return worker->host_->owner().is_caller() && !worker->may_poll();
         });
}

void WorkerCore::watch_for_forks() {
  railyard::watch_for_forks();
  // The child's thread gives its workers up, so that the fast path, which only an owner takes,
  // needs no test for a fork.
  [[maybe_unused]] static const int once = ::pthread_atfork(nullptr, nullptr, [] {
    if (Attached::existing != nullptr) {
      for (const auto& worker : Attached::existing->workers) {
        worker->host_->abandon();
      }
    }
  });
}

bool WorkerCore::claim() {
  State expected = State::unused;
  return state_.compare_exchange_strong(expected, State::running);
}

void WorkerCore::attach() {
  thread_ = ::gettid();
  if (!Attached::gone) {
    Attached::to_this_thread().workers.push_back(shared_from_this());
  }
  host_->adopt();
}

void WorkerCore::request_refusal_of_calls() {
  host_->loop().mailbox().post([&host = *host_] { host.refuse_calls(); });
}

void WorkerCore::request_stop(Deadline deadline) {
  host_->loop().mailbox().post([&host = *host_, deadline] { host.drain(deadline); });
  stop_requested_ = true;
}

void WorkerCore::report_misuse(const char* call) {
  if (stop_requested_ || in_forked_child()) {
    return;
  }
  // The call is likely to be in a loop, so each line is rarer than the last.
  if (const std::uint64_t count = ++misuses_; std::has_single_bit(count)) {
    log(LogLevel::error,
        "Worker::{} did nothing for worker {} ({} times so far): it was called {}; call it on the "
        "thread that attached the worker, outside callbacks",
        call, host_->index(), count,
        host_->owner().is_caller() ? "inside a callback" : "on another thread");
  }
}

void WorkerCore::stop_if_drained() {
  if (!host_->drained()) {
    return;
  }
  const auto keep = shared_from_this();
  host_->stop();
  host_->abandon();
  if (!Attached::gone) {
    std::erase(Attached::to_this_thread().workers, keep);
  }
  state_ = State::stopped;
}

std::size_t WorkerCore::poll_or_sleep(Deadline deadline) {
  constexpr unsigned tries_while_spinning = 16;
  const std::size_t work = poll(deadline > host_->loop().now() ? tries_while_spinning : 1);
  if (work == 0 && !stopped()) {
    rest(deadline);
  }
  return work;
}

void WorkerCore::rest(Deadline deadline) {
  const Deadline now = host_->loop().now();
  switch (idler_.next(host_->take_activity(), now)) {
    case IdleStep::spin:
      break;
    case IdleStep::yield:
      std::this_thread::yield();
      break;
    case IdleStep::sleep:
      if (deadline > now && host_->prepare_wait(deadline)) {
        host_->blocks()->trim();
        host_->loop().wait();
      }
      break;
  }
}

void WorkerCore::run() {
  while (!stopped()) {
    poll_or_sleep(no_deadline);
  }
}

NodeStatus::Worker WorkerCore::status() const {
  const State state = state_;
  const char* const activity = host_->loop().mailbox().waiting() ? "sleeping" : "polling";
  const char* const stillness = state == State::unused ? "new" : "stopped";
  const WorkerCounters& counters = host_->counters();
  const Load::Reading load = load_.read(Clock::now());
  NodeStatus::Worker status;
  counters_->read(status);
  status.index = host_->index();
  // The application may have left its thread unpinned, or have moved it since.
  const pid_t thread = state == State::running ? thread_.load() : 0;
  const CpuSet allowed = thread != 0 ? CpuSet::of_thread(thread) : CpuSet();
  status.cpus = (allowed.empty() ? lcore_.cpus : allowed).list();
  status.numa = lcore_.numa_node;
  status.state = state == State::running ? activity : stillness;
  status.sessions = counters.sessions.get();
  status.lanes = counters.lanes.get();
  status.callback_exceptions = counters.callback_exceptions.get();
  status.send_budget_bytes = host_->blocks()->sending.total();
  status.receive_budget_bytes = host_->blocks()->receiving.total();
  status.stalled_sessions = counters.stalled_sessions.get();
  status.busy_ns = static_cast<std::uint64_t>(load.busy.count());
  status.busy_percent = load.busy_percent;
  status.longest_poll_ns = static_cast<std::uint64_t>(load.longest_poll.count());
  return status;
}

}  // namespace railyard
