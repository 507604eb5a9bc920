#include "base/line_queue.hpp"

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <system_error>
#include <thread>
#include <utility>

#include "base/signals.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

constexpr std::size_t max_queued_bytes = mib;
constexpr Duration patience_with_writer = std::chrono::seconds(1);

/// The process's CPUs before any thread is pinned, so that a writer need not share the CPU of the
/// worker that starts it.
const cpu_set_t initial_cpus = []() noexcept {
  cpu_set_t cpus{};
  (void)::sched_getaffinity(0, sizeof cpus, &cpus);
  return cpus;
}();

}  // namespace

void LineQueue::push(Line line) {
  const std::lock_guard lock(mutex_);
  if (bytes_ < max_queued_bytes) {
    bytes_ += sizeof line + line.text.size();
    lines_.push_back(std::move(line));
  } else {
    ++dropped_;
  }
  start_writer();
}

void LineQueue::flush() {
  std::unique_lock lock(mutex_);
  start_writer();
  caught_up_.wait_until(lock, behind_since_ + patience_with_writer, [this] { return !writing_; });
}

void LineQueue::start_writer() {
  if (writing_ || lines_.empty()) {
    return;
  }
  behind_since_ = Clock::now();
  try {
    const SignalsBlocked blocked;
    std::thread(&LineQueue::run_writer, this).detach();
    writing_ = true;
  } catch (const std::system_error&) {
    writing_ = false;  // The lines stay, and the next push or flush tries again.
  }
}

void LineQueue::run_writer() {
  ::pthread_setname_np(::pthread_self(), "ry-log");
  (void)::sched_setaffinity(0, sizeof initial_cpus, &initial_cpus);
  std::unique_lock lock(mutex_);
  while (!lines_.empty()) {
    const std::vector<Line> lines = std::exchange(lines_, {});
    const std::size_t dropped = std::exchange(dropped_, 0);
    bytes_ = 0;
    lock.unlock();
    for (const Line& line : lines) {
      write_(line);
    }
    if (dropped > 0) {
      report_drops_(dropped);
    }
    lock.lock();
  }
  writing_ = false;
  caught_up_.notify_all();
}

void write_line(int descriptor, std::string_view text) {
  const std::string line = std::string(text) + '\n';
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(descriptor, rest.data(), rest.size()));
    if (count > 0) {
      rest.remove_prefix(static_cast<std::size_t>(count));
    } else if (count < 0 && errno == EAGAIN) {  // Another process has made it non-blocking.
      pollfd room{.fd = descriptor, .events = POLLOUT, .revents = 0};
      ::poll(&room, 1, -1);
    } else {
      return;
    }
  }
}

}  // namespace railyard
