#include "lcore/mailbox.hpp"

#include <sys/eventfd.h>

#include <array>
#include <thread>

#include "base/fork.hpp"

namespace railyard {
namespace {

constexpr std::size_t mail_per_poll = 64;

class Task final : public Mail {
 public:
  explicit Task(Function<void()> body) : body_(std::move(body)) {}

  void deliver() override {
    const std::unique_ptr<Task> self(this);
    body_();
  }

 private:
  Function<void()> body_;
};

}  // namespace

Mailbox::Mailbox(Ring<Mail> ring, Fd doorbell)
    : ring_(std::move(ring)), doorbell_(std::move(doorbell)) {}

bool Mailbox::send(Mail& mail) {
  ++senders_;
  const bool open = !closed_;
  if (open && (crowded() || !ring_.push(&mail))) {
    const std::lock_guard lock(overflow_mutex_);
    overflow_.push_back(&mail);
    overflowing_ = true;
  }
  // Also the barrier that pairs with prepare_wait: the worker sees the mail, or we see it waiting.
  --senders_;
  wake();
  return open;
}

void Mailbox::wake() {
  if (waiting_ && waiting_.exchange(false)) {
    ring();
  }
}

void Mailbox::ring() { ::eventfd_write(doorbell_.get(), 1); }

bool Mailbox::post(Function<void()> task) {
  auto mail = std::make_unique<Task>(std::move(task));
  if (in_forked_child() || !send(*mail)) {
    return false;
  }
  std::ignore = mail.release();
  return true;
}

std::size_t Mailbox::deliver() {
  if (crowded()) [[unlikely]] {
    refill();
  }
  std::array<Mail*, mail_per_poll> room;
  const auto burst = ring_.pop(room);
  // Pairs with each sender's increment. By the C++ model, the ring orders only the last sender.
  std::ignore = senders_.load(std::memory_order_acquire);
  for (Mail* const mail : burst) {
    mail->deliver();
  }
  return burst.size();
}

std::size_t Mailbox::catch_up() {
  std::size_t delivered = 0;
  for (marker_.sent = send(marker_); marker_.sent;) {
    const std::size_t burst = deliver();
    if (burst == 0) {
      std::this_thread::yield();  // A sender has been preempted in the middle of its push.
    }
    delivered += burst;
  }
  return delivered;
}

void Mailbox::refill() {
  const std::lock_guard lock(overflow_mutex_);
  while (!overflow_.empty() && ring_.push(overflow_.front())) {
    overflow_.pop_front();
  }
  overflowing_ = !overflow_.empty();
}

void Mailbox::close() {
  closed_ = true;
  while (senders_ != 0) {
    std::this_thread::yield();
  }
  while (!empty()) {
    deliver();
  }
}

bool Mailbox::prepare_wait() {
  waiting_ = true;
  full_barrier();
  return empty();
}

void Mailbox::end_wait() {
  waiting_ = false;
  eventfd_t ignored = 0;
  ::eventfd_read(doorbell_.get(), &ignored);
}

}  // namespace railyard
