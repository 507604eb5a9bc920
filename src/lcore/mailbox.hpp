#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include <railyard/function.hpp>

#include "base/cpu.hpp"
#include "base/fd.hpp"
#include "base/immovable.hpp"
#include "rings/ring.hpp"

namespace railyard {

/// Something sent to a worker. It looks after its own memory.
class Mail {
 public:
  /// Runs on the worker, exactly once for each time that a mailbox took it.
  virtual void deliver() = 0;

  Mail(const Mail&) = delete;
  Mail& operator=(const Mail&) = delete;

 protected:
  Mail() = default;
  ~Mail() = default;
};

/// The one way into a worker from other threads. Mail from one thread is delivered in order.
class Mailbox : Immovable {
 public:
  Mailbox(Ring<Mail> ring, Fd doorbell);

  // From any thread. They give false once the mailbox is closed.

  /// Never refuses for lack of room: what the ring cannot hold waits under a lock. Senders keep
  /// their own bounds, or check `crowded`.
  [[nodiscard]] bool send(Mail& mail);
  bool post(Function<void()> task);
  [[nodiscard]] bool crowded() const { return overflowing_.load(std::memory_order_relaxed); }
  /// Ends the worker's wait, if it is in one.
  void wake();

  // For the worker.

  [[nodiscard]] bool empty() const { return ring_.empty() && !crowded(); }
  /// Delivers one burst.
  std::size_t deliver();
  /// Unlike `empty`, it knows of mail that the ring hides behind a sender that has been preempted.
  [[nodiscard]] bool has_mail() const { return senders_ != 0 || !empty(); }
  /// Delivers all that was sent before this call.
  std::size_t catch_up();
  /// Refuses further mail, and delivers what it has taken.
  void close();

  [[nodiscard]] int fd() const { return doorbell_.get(); }
  /// False if there is mail. Otherwise the next mail makes `fd` readable.
  bool prepare_wait();
  void end_wait();
  /// Makes `fd` readable until `end_wait`.
  void ring();
  [[nodiscard]] bool waiting() const { return waiting_.load(std::memory_order_relaxed); }

 private:
  /// Comes out of the mailbox after all earlier mail.
  struct Marker final : Mail {
    void deliver() override { sent = false; }
    bool sent = false;
  };

  void refill();

  Ring<Mail> ring_;
  Fd doorbell_;
  std::atomic<bool> waiting_ = false;
  std::atomic<bool> overflowing_ = false;
  std::atomic<bool> closed_ = false;

  // Apart from what the worker polls.
  alignas(cache_line) std::atomic<unsigned> senders_ = 0;
  std::mutex overflow_mutex_;
  std::deque<Mail*> overflow_;
  Marker marker_;
};

}  // namespace railyard
