#include "worker/worker_core.hpp"

#include <algorithm>
#include <thread>

#include "lcore/eal.hpp"

namespace railyard {

void WorkerCore::request_refusal_of_calls() {
  host_->loop().mailbox().post([&host = *host_] { host.refuse_calls(); });
}

void WorkerCore::request_stop(Deadline deadline) {
  host_->loop().mailbox().post([&host = *host_, deadline] { host.drain(deadline); });
  stop_requested_ = true;
}

[[gnu::noinline]] void WorkerCore::stop_if_drained() {
  if (!host_->drained()) {
    return;
  }
  host_->stop();
  const auto keep = std::move(self_);
  leave_thread(State::stopped);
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
      sleep(now, deadline);
      break;
  }
}

void WorkerCore::sleep(Deadline now, Deadline deadline) {
  // Cached blocks outlast a short sleep, or each large message would fault its pages in again.
  const Deadline trim_at = idler_.last_active() + Idler::most_awake;
  if (deadline > now &&
      host_->prepare_wait(now < trim_at ? std::min(deadline, trim_at) : deadline)) {
    if (now >= trim_at) {
      host_->blocks()->trim();
    }
    host_->loop().wait();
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
  const pid_t thread = state == State::dedicated || state == State::launched ? thread_.load() : 0;
  const CpuSet allowed = thread != 0 ? CpuSet::of_thread(thread) : CpuSet();
  const CpuSet unplaced = is_shared() ? library_cpus() : lcore_.cpus;
  status.cpus = (allowed.empty() ? unplaced : allowed).list();
  status.numa = lcore_.numa_node;
  status.state = state == State::unused || state == State::stopped ? stillness : activity;
  status.sessions = counters.sessions.get();
  status.lanes = counters.lanes.get();
  status.callback_exceptions = counters.callback_exceptions.get();
  status.send_budget_bytes = host_->blocks()->sending.total();
  status.receive_budget_bytes =
      host_->blocks()->receiving.total() + counters.unexpected_bytes.get();
  status.stalled_sessions = counters.stalled_sessions.get();
  status.send_budget_limit_bytes = host_->blocks()->sending.limit;
  status.receive_budget_limit_bytes = host_->blocks()->receiving.limit;
  status.max_operations = host_->settings().operations;
  // The pool's count is the sum of two, which are not read at one instant.
  const std::int64_t most = host_->settings().operations;
  status.pending_operations =
      static_cast<std::uint64_t>(std::max<std::int64_t>(most - host_->ops().free_count(), 0)) +
      host_->ops().extra_count();
  status.unanswered_calls = counters.deferred_calls.get();
  status.backlog_operations = counters.backlog_operations.get();
  status.posted_receives = host_->receives().posted_count();
  status.unexpected_messages = host_->receives().unexpected_count();
  status.handlers = host_->handlers().status();
  status.busy_ns = static_cast<std::uint64_t>(load.busy.count());
  status.busy_percent = load.busy_percent;
  status.longest_poll_ns = static_cast<std::uint64_t>(load.longest_poll.count());
  return status;
}

}  // namespace railyard
