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

/// A `Worker`'s state: a session host, where it runs, and which thread has it.
///
/// `state_` is the lock on all that only the worker's thread may touch. `claim` acquires it, and
/// `release` releases it.
class WorkerCore : public std::enable_shared_from_this<WorkerCore>, public ListHook<> {
 public:
  enum class State : std::uint8_t {
    unused,     ///< no thread has it, and it gets no new sessions
    detached,   ///< no thread has it, and any may poll it
    borrowed,   ///< for one call
    attached,   ///< through `Worker::attach`
    dedicated,  ///< through `Node::attach`
    launched,
    stopped,
  };

  /// Gives the calling thread the worker while this lives. It converts to false if a thread, even
  /// the caller, had it already.
  class Borrow : railyard::Immovable {
   public:
    explicit Borrow(WorkerCore& worker);
    ~Borrow();

    explicit operator bool() const { return worker_ != nullptr; }
    /// How much mail it delivered in taking the worker.
    [[nodiscard]] std::size_t work() const { return work_; }
    /// Whether another thread has had the worker since the caller.
    [[nodiscard]] bool follows_another() const { return follows_another_; }

   private:
    WorkerCore* worker_;
    bool follows_another_ = false;
    std::size_t work_ = 0;
  };

  /// How long a thread sleeps when nothing would wake it.
  static constexpr Duration nap = std::chrono::microseconds(500);

  WorkerCore(std::shared_ptr<SessionHost> host, Lcore lcore, IdlePolicy idle,
             std::shared_ptr<SlowPathProxy> slow_path);
  ~WorkerCore();

  // Any thread.

  [[nodiscard]] const std::shared_ptr<SessionHost>& host() const { return host_; }
  [[nodiscard]] const Lcore& lcore() const { return lcore_; }
  [[nodiscard]] SlowPathProxy& slow_path() const { return *slow_path_; }
  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool running() const { return state_ != State::unused && !stopped(); }
  [[nodiscard]] bool stopped() const { return state_ == State::stopped; }
  /// Whether threads take turns at it.
  [[nodiscard]] bool is_shared() const {
    const State state = state_;
    return state >= State::detached && state <= State::attached;
  }
  /// Reserves a worker that no thread has, for one that will `attach` it.
  [[nodiscard]] bool claim(State as);
  /// Whether a thread has failed to attach it since the last call. One that would sleep with the
  /// worker must then stand back for a moment, or the other would never find it free.
  [[nodiscard]] bool take_wanted() { return wanted_ && wanted_.exchange(false); }
  void release(State to) { state_.store(to, std::memory_order_release); }
  /// Lets other nodes have its CPU.
  void release_cpu() { lcore_.claim.reset(); }
  void request_refusal_of_calls();
  /// Asks the worker to close its sessions, and to stop once they are down.
  void request_stop(Deadline deadline);
  /// The node has stopped waiting for it, so the last thread to have it must stop it.
  void disown();

  // These are the application's calls, from a thread that may not have the worker.

  Status try_attach();
  Status detach();
  std::size_t try_poll() { return may_poll() ? poll() : borrow_and_poll(); }
  std::size_t try_poll_or_sleep(Deadline deadline);
  bool try_prepare_wait();

  // The slow path.

  [[nodiscard]] const std::shared_ptr<CounterSum>& counters() const { return counters_; }
  [[nodiscard]] NodeStatus::Worker status() const;

  // The worker's thread.

  /// Gives a claimed worker to the calling thread, until that detaches it or ends.
  void attach(bool shares_cpu);
  [[nodiscard]] bool may_poll() const { return host_->owner().may_transmit() && !host_->polling(); }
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

  /// The workers that the calling thread has now.
  static std::vector<std::shared_ptr<WorkerCore>> of_this_thread();
  static bool in_callback();
  /// From now on, no thread of a forked child is a worker.
  static void watch_for_forks();

 private:
  struct ThreadEnd;

  void keep_self();
  std::size_t enter_thread(bool shares_cpu);
  void leave_thread(State to);
  void unlist();
  Status explain_failed_claim();
  Status detach_with_care();
  std::size_t borrow_and_poll();
  bool prepare_wait();
  void report_misuse(const char* call);
  void stop_if_drained();
  void rest(Deadline deadline);
  void sleep(Deadline now, Deadline deadline);

  std::shared_ptr<SessionHost> host_;
  Idler idler_;
  Lcore lcore_;
  std::shared_ptr<SlowPathProxy> slow_path_;
  std::atomic<State> state_ = State::unused;
  std::atomic<pid_t> thread_ = 0;  ///< that it was last dedicated to, or launched on
  std::atomic<std::uint64_t> misuses_ = 0;
  std::atomic<bool> stop_requested_ = false;
  std::atomic<bool> disowned_ = false;
  std::atomic<bool> wanted_ = false;

  /// From its first thread until it stops, so that a change of thread counts no references.
  std::shared_ptr<WorkerCore> self_;
  WorkerCore* next_of_thread_ = nullptr;
  const void* last_thread_ = nullptr;
  bool watched_ = false;  ///< the application has waited on its descriptor
  bool armed_ = false;    ///< the thread that has it has prepared such a wait

  const std::shared_ptr<CounterSum> counters_ = std::make_shared<CounterSum>();
  Load load_;
};

}  // namespace railyard
