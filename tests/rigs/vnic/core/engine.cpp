#include "core/engine.hpp"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <csignal>
#include <thread>

// Present only in a program built with ThreadSanitizer.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreWritesBegin(const char*, int);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreWritesEnd(const char*, int);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreSyncBegin(const char*, int);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreSyncEnd(const char*, int);
}
// NOLINTEND(readability-identifier-naming)

namespace vnic {
namespace {

using namespace std::chrono_literals;

constexpr unsigned polls_of_a_spinner = 32;
constexpr auto stand_by_time = 1ms;
/// After this long without work, a spinner naps for as long: the peer may be waiting for its core.
/// Yielding instead would give a whole time slice to any other busy program.
constexpr auto patience = 50us;
constexpr std::chrono::nanoseconds shortest_watch = 1ms;
constexpr std::chrono::nanoseconds longest_watch = 250ms;

void sleep(std::span<pollfd> descriptors, std::chrono::nanoseconds limit) {
  const timespec timeout{.tv_sec = 0, .tv_nsec = limit.count()};
  ppoll(descriptors.data(), descriptors.size(), &timeout, nullptr);
}

void use_any_core() {
  cpu_set_t all;
  std::memset(&all, 0xff, sizeof all);
  sched_setaffinity(0, sizeof all, &all);
}

/// From Linux 6.12, a thread with a short time slice preempts a spinning one as soon as it wakes.
void ask_for_short_slices() {
  struct {
    std::uint32_t size = sizeof *this;
    std::uint32_t policy = SCHED_OTHER;
    std::uint64_t flags = 0;
    std::int32_t nice = getpriority(PRIO_PROCESS, 0);
    std::uint32_t priority = 0;
    std::chrono::nanoseconds slice = 100us;
    std::array<std::uint64_t, 2> unused{};
  } attributes;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

std::chrono::nanoseconds Transport::watch(std::chrono::nanoseconds idle) const {
  return std::clamp(3 * idle, shortest_watch, longest_watch);
}

Unseen::Unseen() {
  if (AnnotateIgnoreSyncBegin) {
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);  // and reads
    AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
  }
}

Unseen::~Unseen() {
  if (AnnotateIgnoreSyncEnd) {
    AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
  }
}

Engine::Lock::Lock(Engine& engine) : lock_(engine.mutex_, std::defer_lock) {
  ++engine.waiters_;
  lock_.lock();
  --engine.waiters_;
}

Engine::Engine() : alarm_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {
  // The thread must never take a signal that is meant for the program.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread([this] { run(); }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void Engine::add(Transport& transport) {
  transports_.push_back(&transport);
  wake();
}

void Engine::after(Clock::duration delay, std::function<void()> action) {
  timers_.emplace(now_ + delay, std::move(action));
}

bool Engine::step() {
  now_ = Clock::now();
  bool worked = false;
  try {
    for (Transport* transport : transports_) {
      worked |= transport->step();
    }
    while (!timers_.empty() && timers_.begin()->first <= now_) {
      timers_.extract(timers_.begin()).mapped()();
      worked = true;
    }
  } catch (const std::exception& error) {
    die(std::string("the device cannot go on: ") + error.what());
  }
  if (worked) {
    last_work_ = now_;
  }
  return worked;
}

void Engine::on_poll() {
  const Unseen unseen;
  static thread_local Clock::time_point idle_since;
  const int program_errno = errno;
  const bool spinning = recent_polls_.fetch_add(1, std::memory_order_relaxed) >= polls_of_a_spinner;
  std::unique_lock lock(mutex_, std::defer_lock);
  if (waiters_ == 0 && lock.try_lock()) {
    if (step()) {
      on_doorbell();  // there may be new timers, and this poll may be the last
    }
    idle_since = std::max(idle_since, last_work_);
  }
  if (spinning && Clock::now() - idle_since > patience) {
    std::vector<pollfd> descriptors;
    Clock::duration limit = patience;
    if (lock) {
      limit = prepare_sleep(descriptors, limit);
      lock.unlock();
    }
    sleep(descriptors, limit);
    idle_since = Clock::now();
  }
  errno = program_errno;
}

// The exchange orders the doorbell before it. It pairs with the one in run().
void Engine::on_doorbell() {
  if (on_watch_.exchange(false)) {
    wake();
  }
}

// A program that arms is about to stop spinning.
void Engine::on_arm() {
  recent_polls_ = 0;
  if (standing_by_.exchange(false)) {
    wake();
  }
}

void Engine::wake() const {
  const Unseen unseen;
  eventfd_write(alarm_.get(), 1);
}

void Engine::run() {
  const Unseen unseen;
  pthread_setname_np(pthread_self(), "vnic");
  prctl(PR_SET_TIMERSLACK, 1);
  use_any_core();
  ask_for_short_slices();
  std::vector<pollfd> descriptors;
  for (;;) {
    descriptors.assign(1, {alarm_.get(), POLLIN, 0});
    Clock::duration limit = stand_by_time;
    standing_by_ = true;
    if (recent_polls_.exchange(0) < polls_of_a_spinner) {
      standing_by_ = false;
      const Lock lock(*this);
      on_watch_.exchange(true);
      step();
      limit = prepare_sleep(descriptors, longest_watch);
    }
    sleep(descriptors, limit);
    on_watch_ = false;
    if (descriptors.front().revents != 0) {
      eventfd_t ignored = 0;
      eventfd_read(alarm_.get(), &ignored);
    }
  }
}

Engine::Clock::duration Engine::prepare_sleep(std::vector<pollfd>& descriptors,
                                              Clock::duration limit) const {
  for (const Transport* transport : transports_) {
    descriptors.push_back({transport->descriptor(), POLLIN, 0});
    limit = std::min(limit, transport->watch(now_ - last_work_));
  }
  return timers_.empty() ? limit : std::min(limit, timers_.begin()->first - now_);
}

}  // namespace vnic
