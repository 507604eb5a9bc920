#include "slowpath/background.hpp"

#include <deque>
#include <mutex>

#include <oneapi/tbb/task_arena.h>

#include "lcore/eal.hpp"
#include "lcore/thread.hpp"

namespace railyard {
namespace {

/// Tasks pass through a queue of ours, so that their hand-over is visible to a race detector.
struct Background {
  tbb::task_arena arena;
  std::mutex mutex;
  std::deque<Function<void()>> tasks;
};

// This is never destroyed, since a look-up may still be waiting when the process exits.
Background& background() {
  static auto* const instance = new Background;
  return *instance;
}

void run_next() {
  std::unique_lock lock(background().mutex);
  const Function<void()> task = std::move(background().tasks.front());
  background().tasks.pop_front();
  lock.unlock();
  // The arena's thread may have been started by a pinned worker.
  std::ignore = library_cpus().pin_this_thread();
  task();
}

}  // namespace

void run_in_background(Function<void()> task) {
  const SignalsBlocked blocked;
  const std::lock_guard lock(background().mutex);
  background().tasks.push_back(std::move(task));
  background().arena.enqueue([] { run_next(); });
}

}  // namespace railyard
