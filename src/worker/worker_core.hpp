#pragma once

#include <atomic>
#include <memory>

#include <railyard/status.hpp>

#include "lcore/idler.hpp"
#include "lcore/lcore.hpp"
#include "lcore/load.hpp"
#include "monitor/counter_sum.hpp"
#include "session/host.hpp"

namespace railyard {

class SlowPathProxy;

/// A `Worker`'s state: a session host, where it runs, and which thread runs it.
class WorkerCore : public std::enable_shared_from_this<WorkerCore>, Immovable {
 public:
  WorkerCore(std::shared_ptr<SessionHost> host, Lcore lcore, IdlePolicy idle,
             std::shared_ptr<SlowPathProxy> slow_path)
      : host_(std::move(host)),
        idler_(idle),
        lcore_(std::move(lcore)),
        slow_path_(std::move(slow_path)) {}

  // Any thread.

  [[nodiscard]] const std::shared_ptr<SessionHost>& host() const { return host_; }
  [[nodiscard]] const Lcore& lcore() const { return lcore_; }
  [[nodiscard]] SlowPathProxy& slow_path() const { return *slow_path_; }
  [[nodiscard]] bool running() const { return state_ == State::running; }
  [[nodiscard]] bool stopped() const { return state_ == State::stopped; }
  /// Reserves an unused worker for a thread that will `attach` it.
  [[nodiscard]] bool claim();
  void release() { state_ = State::unused; }
  /// Lets other nodes have its CPU.
  void release_cpu() { lcore_.claim.reset(); }
  void request_refusal_of_calls();
  /// Asks the worker to close its sessions, and to stop once they are down.
  void request_stop(Deadline deadline);

  // The slow path.

  [[nodiscard]] const std::shared_ptr<CounterSum>& counters() const { return counters_; }
  [[nodiscard]] NodeStatus::Worker status() const;

  // The worker's thread.

  /// Makes the calling thread the worker. It becomes unused again if the thread ends first.
  void attach();
  [[nodiscard]] bool may_poll() const { return host_->owner().may_transmit() && !host_->polling(); }
  /// `may_poll`, for the application's `call`, which is logged if it is a mistake.
  [[nodiscard]] bool admits(const char* call) {
    if (may_poll()) [[likely]] {
      return true;
    }
    report_misuse(call);
    return false;
  }
  std::size_t poll(unsigned tries = 1) {
    const Deadline now = host_->loop().read_clock();
    const std::size_t work = host_->poll(now, tries);
    if (work != 0) {
      // Not the next poll's reading: the application may do anything in between.
      load_.add_poll(now, host_->loop().read_clock());
    }
    if (host_->draining()) [[unlikely]] {
      stop_if_drained();
    }
    return work;
  }
  std::size_t poll_or_sleep(Deadline deadline);
  /// Polls until the worker is stopped.
  void run();

  /// The workers that the calling thread has attached, and that have not stopped.
  static std::vector<std::shared_ptr<WorkerCore>> of_this_thread();
  static bool in_callback();
  /// From now on, the one thread of a forked child is no worker.
  static void watch_for_forks();

 private:
  enum class State : std::uint8_t { unused, running, stopped };
  class Attached;

  void report_misuse(const char* call);
  void stop_if_drained();
  void rest(Deadline deadline);

  std::shared_ptr<SessionHost> host_;
  Idler idler_;
  Lcore lcore_;
  std::shared_ptr<SlowPathProxy> slow_path_;
  std::atomic<State> state_ = State::unused;
  std::atomic<pid_t> thread_ = 0;  ///< that attached it last
  std::atomic<std::uint64_t> misuses_ = 0;
  std::atomic<bool> stop_requested_ = false;
  const std::shared_ptr<CounterSum> counters_ = std::make_shared<CounterSum>();
  Load load_;
};

}  // namespace railyard
