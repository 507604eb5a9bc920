#include "progress.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <mutex>
#include <system_error>

namespace railyard::ofi {
namespace {

constexpr int tick_ms = 5;
constexpr auto spin_before_sleep = std::chrono::microseconds(200);

}  // namespace

Progress::Progress() : doorbell_(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (doorbell_ < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot make an eventfd");
  }
}

Progress::~Progress() {
  stopping_ = true;
  wake();
  if (thread_.joinable()) {
    thread_.join();
  }
  ::close(doorbell_);
}

void Progress::add(const Worker& worker) {
  if (!thread_.joinable()) {
    thread_ = std::thread([this] { run(); });
  }
  workers_.push_back(&worker);
  wake();
}

void Progress::remove(const Worker& worker) {
  std::erase(workers_, &worker);
  wake();
}

inline std::size_t Progress::poll_workers() {
  std::size_t work = 0;
  for (const Worker* const worker : workers_) {
    work += worker->poll();
  }
  return work;
}

void Progress::poll() {
  polled_.store(true, std::memory_order_relaxed);
  poll_workers();
}

bool Progress::wait(Deadline deadline, const Function<bool()>& done) {
  const Deadline sleep_at = std::min(deadline, after(spin_before_sleep));
  for (bool spins = true; spins && !done(); spins = Clock::now() < sleep_at) {
    unlock();
    lock();
    poll();
  }
  if (done() || sleep_at == deadline) {
    return done();
  }
  polled_ = called_ = false;
  wake();
  ++sleepers_;
  const bool is_done = changed_.wait_until(*this, deadline, std::cref(done));
  --sleepers_;
  return is_done;
}

void Progress::wake() const { ::eventfd_write(doorbell_, 1); }

void Progress::run() {
  sigset_t signals;
  ::sigfillset(&signals);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  ::pthread_setname_np(::pthread_self(), "railyard-fi");
  while (!stopping_) {
    if (polled_.exchange(false, std::memory_order_relaxed)) {
      sleep({}, tick_ms);
      continue;
    }
    std::unique_lock guard(*this);
    if (poll_workers() != 0) {
      guard.unlock();
      std::this_thread::yield();  // The application may be waiting for the lock.
    } else if (std::exchange(called_, false)) {
      // Each of the application's calls would wake a thread that watched the workers.
      guard.unlock();
      sleep({}, tick_ms);
    } else if (std::ranges::all_of(workers_, &Worker::prepare_wait)) {
      std::vector<Worker> watched;  // The copies keep the descriptors open.
      watched.reserve(workers_.size());
      for (const Worker* const worker : workers_) {
        watched.push_back(*worker);
      }
      guard.unlock();
      sleep(watched, -1);
    }
  }
}

void Progress::sleep(const std::vector<Worker>& watched, int milliseconds) const {
  std::vector<pollfd> descriptors{{doorbell_, POLLIN, 0}};
  for (const Worker& worker : watched) {
    descriptors.push_back({worker.fd(), POLLIN, 0});
  }
  ::poll(descriptors.data(), descriptors.size(), milliseconds);
  if (eventfd_t rings = 0; descriptors.front().revents != 0) {
    ::eventfd_read(doorbell_, &rings);
  }
}

}  // namespace railyard::ofi
