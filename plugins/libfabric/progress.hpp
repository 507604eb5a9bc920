#pragma once

#include <atomic>
#include <condition_variable>
#include <thread>
#include <vector>

#include <railyard/worker.hpp>

namespace railyard::ofi {

/// A domain's lock, and the polling of its endpoints' workers. Every callback runs under the lock.
///
/// The application polls whenever it reads a completion queue or a counter. When it has not done so
/// for a tick, a thread takes its place. Otherwise a message that waits for a session or for
/// credits would not leave while its sender computes, although its send has completed.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// It is held only briefly, and costs half of what a mutex would.
  void lock() {
    while (locked_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      std::this_thread::yield();
    }
  }
  void unlock() { locked_.store(false, std::memory_order_release); }

  // The rest need the lock.

  void add(const Worker& worker);
  void remove(const Worker& worker);

  /// The application has had a worker without polling it.
  void note_call() { called_ = true; }
  /// Polls for the application.
  void poll();
  /// Polls, and then sleeps without the lock, until `done` or the deadline. Gives `done()`.
  bool wait(Deadline deadline, const Function<bool()>& done);
  /// Something that `wait` may be waiting for has happened.
  void notify() {
    if (sleepers_ != 0) [[unlikely]] {
      changed_.notify_all();
    }
  }

  /// Turns one of libfabric's time-outs, which is negative for none, into a deadline.
  static Deadline deadline_in(int milliseconds) {
    return milliseconds < 0 ? no_deadline : after(std::chrono::milliseconds(milliseconds));
  }

 private:
  std::size_t poll_workers();
  void wake() const;
  void run();
  void sleep(const std::vector<Worker>& watched, int milliseconds) const;

  std::atomic<bool> locked_ = false;
  std::atomic<bool> polled_ = false;  ///< by the application, since the thread last looked
  bool called_ = false;               ///< likewise
  unsigned sleepers_ = 0;
  std::vector<const Worker*> workers_;
  std::condition_variable_any changed_;
  std::atomic<bool> stopping_ = false;
  int doorbell_;
  std::thread thread_;
};

}  // namespace railyard::ofi
