#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "worker/worker_core.hpp"

namespace railyard {

/// Lets a thread wait for a callback, while it polls the workers that it has, if any.
class Wait : Immovable {
 public:
  /// `host` is the worker on which the callback will run, if on any.
  explicit Wait(const SessionHost* host = nullptr);

  /// Ends the wait. Any thread may call it.
  void finish();
  /// Waits for `finish`, and returns false if `limit` comes first.
  bool until_finished(Deadline limit = no_deadline);
  /// One short step of waiting for something that gives no callback.
  void pause();

 private:
  const SessionHost* host_;
  std::vector<std::shared_ptr<WorkerCore>> workers_ = WorkerCore::of_this_thread();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> finished_ = false;
};

}  // namespace railyard
