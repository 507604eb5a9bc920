// How a worker passes from thread to thread.

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <thread>

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "base/log.hpp"
#include "worker/worker_core.hpp"

namespace railyard {
namespace {

/// The first of this thread's workers. It has no destructor, since a node with static storage is
/// shut down after the main thread's destructors have run.
constinit thread_local WorkerCore* first_of_thread = nullptr;  // NOLINT(*-non-const-global-*)

struct AllWorkers {
  std::mutex mutex;
  List<WorkerCore> list;
};

/// It is never destroyed, for the same reason.
AllWorkers& all_workers() {
  static AllWorkers& all = *new AllWorkers;
  return all;
}

}  // namespace

WorkerCore::WorkerCore(std::shared_ptr<SessionHost> host, Lcore lcore, IdlePolicy idle,
                       std::shared_ptr<SlowPathProxy> slow_path)
    : host_(std::move(host)),
      idler_(idle),
      lcore_(std::move(lcore)),
      slow_path_(std::move(slow_path)) {
  const std::lock_guard lock(all_workers().mutex);
  all_workers().list.push_back(*this);
}

WorkerCore::~WorkerCore() {
  const std::lock_guard lock(all_workers().mutex);
  unlink();
}

/// Lets go of a thread's workers when it ends, so that another, or a shutdown, can take them over.
struct WorkerCore::ThreadEnd : railyard::Immovable {
  ThreadEnd() = default;
  ~ThreadEnd() {  // NOLINT(bugprone-exception-escape): only if memory has run out
    while (first_of_thread != nullptr) {
      const std::shared_ptr<WorkerCore> worker = first_of_thread->self_;
      if (worker->host_->polling()) {
        worker->unlist();  // The process is exiting from inside a callback.
      } else if (worker->stop_requested_) {
        worker->run();  // The node may have gone, and nobody else would.
      } else {
        worker->leave_thread(worker->is_shared() ? State::detached : State::unused);
      }
    }
  }
};

std::vector<std::shared_ptr<WorkerCore>> WorkerCore::of_this_thread() {
  std::vector<std::shared_ptr<WorkerCore>> workers;
  for (WorkerCore* worker = first_of_thread; worker != nullptr; worker = worker->next_of_thread_) {
    workers.insert(workers.begin(), worker->self_);
  }
  return workers;
}

bool WorkerCore::in_callback() {
  const WorkerCore* worker = first_of_thread;
  while (worker != nullptr && worker->may_poll()) {
    worker = worker->next_of_thread_;
  }
  return worker != nullptr;
}

void WorkerCore::watch_for_forks() {
  railyard::watch_for_forks();
  // In the child no worker has an owner, so that the fast path, which only an owner takes, needs no
  // test for a fork. That goes for other threads' too, since new threads reuse their tags.
  const auto enter_child = [] {
    first_of_thread = nullptr;
    for (const WorkerCore& worker : all_workers().list) {
      worker.host_->abandon();
    }
    all_workers().mutex.unlock();
  };
  [[maybe_unused]] static const int once = ::pthread_atfork(
      [] { all_workers().mutex.lock(); }, [] { all_workers().mutex.unlock(); }, enter_child);
}

bool WorkerCore::claim(State as) {
  State was = state_.load(std::memory_order_relaxed);
  return was <= State::detached && !in_forked_child() && state_.compare_exchange_strong(was, as);
}

[[gnu::noinline]] void WorkerCore::keep_self() { self_ = shared_from_this(); }

std::size_t WorkerCore::enter_thread(bool shares_cpu) {
  if (!self_) [[unlikely]] {
    keep_self();
  }
  next_of_thread_ = std::exchange(first_of_thread, this);
  last_thread_ = this_thread_tag();
  idler_.set_shares_cpu(shares_cpu);
  return host_->adopt() ? host_->catch_up(host_->loop().read_clock()) : 0;
}

void WorkerCore::leave_thread(State to) {
  // A thread may be asleep on the descriptor, and this one may have used up or outdated its alarm.
  if (const bool armed = std::exchange(armed_, false) && host_->loop().prepared();
      watched_ && !armed) {
    host_->loop().keep_readable();
  }
  host_->abandon();
  unlist();
  release(to);
}

void WorkerCore::unlist() {
  WorkerCore** link = &first_of_thread;
  while (*link != nullptr && *link != this) {
    link = &(*link)->next_of_thread_;
  }
  if (*link != nullptr) {
    *link = next_of_thread_;
  }
}

void WorkerCore::attach(bool shares_cpu) {
  static thread_local const ThreadEnd thread_end;
  if (!is_shared()) {
    thread_ = ::gettid();
  }
  enter_thread(shares_cpu);
}

WorkerCore::Borrow::Borrow(WorkerCore& worker)
    : worker_(worker.claim(State::borrowed) ? &worker : nullptr) {
  if (worker_ != nullptr) {
    follows_another_ = worker.last_thread_ != this_thread_tag();
    work_ = worker.enter_thread(true);
  }
}

WorkerCore::Borrow::~Borrow() {
  // The worker may have stopped meanwhile, or a callback have forked.
  if (worker_ != nullptr && worker_->host_->owner().is_caller()) {
    worker_->leave_thread(State::detached);
  }
}

[[gnu::flatten]] Status WorkerCore::try_attach() {
  if (!claim(State::attached)) [[unlikely]] {
    return explain_failed_claim();
  }
  wanted_.store(false, std::memory_order_relaxed);
  attach(true);
  return {};
}

/// It is a success if the caller has the worker already.
[[gnu::noinline]] Status WorkerCore::explain_failed_claim() {
  if (host_->owner().is_caller()) {
    return {};
  }
  if (in_forked_child() || stopped()) {
    return in_forked_child() ? forked_child_error() : Error(Errc::shut_down);
  }
  if (state_ == State::launched) {
    return fail(Errc::in_use, "worker {} has a thread of its own; attach one that was not launched",
                host_->index());
  }
  if (state_ == State::borrowed) {
    wanted_ = true;
    host_->loop().mailbox().wake();  // A thread that sleeps in a poll would keep it indefinitely.
  }
  return Error(Errc::try_again);
}

[[gnu::flatten]] Status WorkerCore::detach() {
  if (!may_poll() || state_ == State::launched || disowned_) [[unlikely]] {
    return detach_with_care();
  }
  leave_thread(State::detached);
  return {};
}

[[gnu::noinline]] Status WorkerCore::detach_with_care() {
  if (!may_poll() || state_ == State::launched) {
    if (in_forked_child() || stopped()) {
      return in_forked_child() ? forked_child_error() : Status();
    }
    return fail(Errc::invalid_argument,
                "cannot detach worker {} here; call it on the thread that attached the worker, "
                "outside callbacks",
                host_->index());
  }
  run();  // The node has disowned the worker.
  return {};
}

void WorkerCore::disown() {
  disowned_ = true;
  if (claim(State::attached)) {
    attach(true);
  }
}

[[gnu::flatten]] std::size_t WorkerCore::borrow_and_poll() {
  if (const Borrow borrow{*this}) {
    return borrow.work() + poll();
  }
  report_misuse("poll");
  return 0;
}

std::size_t WorkerCore::try_poll_or_sleep(Deadline deadline) {
  if (may_poll()) [[likely]] {
    return poll_or_sleep(deadline);
  }
  if (is_shared() && !in_callback() && take_wanted()) {
    std::this_thread::sleep_until(std::min(deadline, after(nap)));
  }
  if (const Borrow borrow{*this}) {
    const bool may_sleep = borrow.work() == 0 && !borrow.follows_another();
    return borrow.work() + poll_or_sleep(may_sleep ? deadline : Deadline{});
  }
  report_misuse("poll_or_sleep");
  if (is_shared() && !in_callback()) {
    std::this_thread::sleep_until(std::min(deadline, after(nap)));
  }
  return 0;
}

bool WorkerCore::try_prepare_wait() {
  if (may_poll()) {
    return prepare_wait();
  }
  if (const Borrow borrow{*this}) {
    return borrow.work() == 0 && prepare_wait();
  }
  report_misuse("prepare_wait");
  return false;
}

bool WorkerCore::prepare_wait() {
  watched_ = true;
  armed_ = host_->prepare_wait(no_deadline);
  return armed_;
}

[[gnu::noinline]] void WorkerCore::report_misuse(const char* call) {
  const bool in_its_callback = host_->owner().is_caller();
  // Threads that take turns at a worker are bound to find it taken.
  if (stop_requested_ || in_forked_child() || (state_ <= State::attached && !in_its_callback)) {
    return;
  }
  // The call is likely to be in a loop, so each line is rarer than the last.
  if (const std::uint64_t count = ++misuses_; std::has_single_bit(count)) {
    log(LogLevel::error,
        "Worker::{} did nothing for worker {} ({} times so far): it was called {}; call it outside "
        "callbacks, on the thread that attached the worker or after that has detached it",
        call, host_->index(), count, in_its_callback ? "inside a callback" : "on another thread");
  }
}

}  // namespace railyard
