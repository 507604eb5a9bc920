#include "memory/device_thread.hpp"

#include "base/log.hpp"
#include "lcore/eal.hpp"
#include "lcore/thread.hpp"

namespace railyard {

void DeviceThread::post(Function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  if (running_) {
    return;
  }
  auto thread =
      start_thread("railyard-gpu", library_cpus(), [self = shared_from_this()] { self->run(); });
  if (thread) {
    thread->detach();
    running_ = true;
  } else {
    log(LogLevel::error, "a call on a GPU is put off until the next: {}", thread.error().detail());
  }
}

void DeviceThread::wait() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [this] { return !running_; });
}

void DeviceThread::run() {
  std::unique_lock lock(mutex_);
  while (!tasks_.empty()) {
    Function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    task.reset();
    lock.lock();
  }
  running_ = false;
  ended_.notify_all();
}

}  // namespace railyard
