#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "worker/worker_core.hpp"

namespace railyard {

/// Lets a thread wait for a callback. Meanwhile it polls the workers that it has, if any, and those
/// on which the callback depends, if they are detached.
class Wait : Immovable {
 public:
  /// `host` is the worker on which the callback will run, if on any.
  explicit Wait(const SessionHost* host = nullptr);
  /// For a callback that runs elsewhere, but needs these workers to be polled.
  explicit Wait(std::vector<std::shared_ptr<WorkerCore>> needed) : needed_(std::move(needed)) {}
  /// For a revocation, which may need any worker of the node.
  explicit Wait(const MemoryDomain& domain);

  /// Ends the wait. Any thread may call it.
  void finish();
  /// Waits for `finish`, and returns false if `limit` comes first.
  bool until_finished(Deadline limit = no_deadline);
  /// One short step of waiting for something that gives no callback.
  void pause() { step(after(WorkerCore::nap)); }
  [[nodiscard]] bool has_workers() const { return !workers_.empty(); }

 private:
  void step(Deadline limit);
  void sleep_until(Deadline limit);

  const SessionHost* host_ = nullptr;
  std::vector<std::shared_ptr<WorkerCore>> workers_ = WorkerCore::of_this_thread();
  std::vector<std::shared_ptr<WorkerCore>> needed_;
  Deadline yields_until_{};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> finished_ = false;
};

}  // namespace railyard
