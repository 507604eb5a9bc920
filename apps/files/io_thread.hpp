#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include <railyard/function.hpp>

#include "base/immovable.hpp"

namespace railyard::files {

/// A thread for what would block a worker. It may run on any CPU of the process.
class IoThread : Immovable {
 public:
  using Job = Function<void()>;

  /// Jobs run in order, and are destroyed there too. Those left at the end are dropped.
  void submit(Job job);

 private:
  void run(const std::stop_token& stop);
  Job next(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any submitted_;
  std::deque<Job> jobs_;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

}  // namespace railyard::files
