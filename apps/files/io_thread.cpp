#include "files/io_thread.hpp"

#include <pthread.h>

#include "base/log.hpp"
#include "lcore/cpu_set.hpp"

namespace railyard::files {

void IoThread::submit(Job job) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  submitted_.notify_one();
}

void IoThread::run(const std::stop_token& stop) {
  ::pthread_setname_np(::pthread_self(), "ry-files");
  (void)CpuSet::of_process().pin_this_thread();  // a pinned worker may have started it
  while (const Job job = next(stop)) {
    try {
      job();
    } catch (const std::exception& exception) {
      log(LogLevel::error, "a file request failed: {}", exception.what());
    }
  }
}

IoThread::Job IoThread::next(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  submitted_.wait(lock, stop, [this] { return !jobs_.empty(); });
  if (stop.stop_requested()) {
    return {};
  }
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

}  // namespace railyard::files
