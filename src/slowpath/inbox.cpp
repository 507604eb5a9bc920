#include "slowpath/inbox.hpp"

#include <sys/eventfd.h>

#include <atomic>

#include <oneapi/tbb/concurrent_queue.h>

#include "base/cpu.hpp"
#include "base/errors.hpp"

namespace railyard {
namespace {

constexpr int tasks_per_turn = 256;

}  // namespace

struct Inbox::Queue {
  // The queue uses the standard allocator, which the sanitizers can follow.
  tbb::concurrent_queue<Function<void()>, std::allocator<Function<void()>>> tasks;
  std::atomic<bool> closed = false;
};

Result<std::shared_ptr<Inbox>> Inbox::create() {
  Fd signal(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  if (!signal) {
    return system_error("create the slow path's eventfd");
  }
  return std::make_shared<Inbox>(std::move(signal));
}

Inbox::Inbox(Fd signal) : signal_(std::move(signal)), queue_(std::make_unique<Queue>()) {}

Inbox::~Inbox() = default;

void Inbox::post(Function<void()> task) {
  queue_->tasks.push(std::move(task));
  full_barrier();  // Pairs with close(): one of the two sees the task.
  if (queue_->closed) {
    discard();
  } else {
    ::eventfd_write(signal_.get(), 1);
  }
}

void Inbox::run() {
  eventfd_t ignored = 0;
  ::eventfd_read(signal_.get(), &ignored);
  for (int count = 0; count < tasks_per_turn; ++count) {
    Function<void()> task;
    if (queue_->closed || !queue_->tasks.try_pop(task)) {
      return;
    }
    task();
  }
  ::eventfd_write(signal_.get(), 1);
}

void Inbox::close() {
  queue_->closed = true;
  full_barrier();
  discard();
}

void Inbox::discard() {
  for (Function<void()> task; queue_->tasks.try_pop(task);) {
    task.reset();
  }
}

}  // namespace railyard
