#pragma once

#include <memory>
#include <vector>

#include "lcore/clock.hpp"
#include "lcore/mailbox.hpp"
#include "lcore/timers.hpp"
#include "pmd/port.hpp"

namespace railyard {

/// A worker's sources of work, and the one descriptor on which it can wait for them all. Only the
/// worker uses it, except for sending to its mailbox.
class PollLoop : Immovable {
 public:
  struct Parts {
    Ring<Mail> ring;
    Fd doorbell;
    Fd alarm;
    Fd epoll;
  };

  /// `operations` is how many can be under way at once.
  static Result<std::unique_ptr<PollLoop>> create(unsigned operations, int numa_node);
  PollLoop(Parts parts, unsigned operations);

  Mailbox& mailbox() { return mailbox_; }
  Timers& timers() { return timers_; }
  /// As of the latest poll.
  [[nodiscard]] Deadline now() const { return now_; }

  Deadline read_clock() { return clock_.read(); }

  void add(std::shared_ptr<pmd::Port> port);
  void remove(const std::shared_ptr<pmd::Port>& port);
  void drop_ports() { ports_.clear(); }

  /// Looks up to `tries` times for work, on one reading of the clock: a reading takes longer than
  /// a look, and a message that comes meanwhile would wait for it.
  std::size_t poll(Deadline now, unsigned tries = 1) {
    now_ = now;
    if (prepared_) [[unlikely]] {
      end_wait();
    }
    std::size_t work = 0;
    for (;; cpu_pause()) {
      work = mailbox_.empty() ? 0 : mailbox_.deliver();
      for (const auto& port : ports_) {
        work += port->poll(now);
      }
      if (work != 0 || --tries == 0) {
        break;
      }
    }
    // Last, so that an answer that has arrived beats its deadline.
    return timers_.next() <= now ? work + timers_.fire(now) : work;
  }

  /// Delivers all the mail that has been sent so far.
  std::size_t catch_up(Deadline now) {
    now_ = now;
    return mailbox_.catch_up();
  }

  [[nodiscard]] int fd() const { return epoll_.get(); }
  /// False if there is work. Otherwise `fd` becomes readable at the next work, timer or `deadline`.
  bool prepare_wait(Deadline deadline);
  void wait() const;
  /// Whether there has been no poll since `prepare_wait`.
  [[nodiscard]] bool prepared() const { return prepared_; }
  /// Makes `fd` readable until the next `prepare_wait`, however often the loop is polled.
  void keep_readable() {
    if (!std::exchange(kept_readable_, true)) [[unlikely]] {
      end_wait();
      mailbox_.ring();
    }
  }

 private:
  void end_wait();

  CycleClock clock_;
  Deadline now_ = clock_.read();
  bool prepared_ = false;
  bool kept_readable_ = false;
  bool naps_ = false;  ///< some port cannot wake the worker
  std::vector<std::shared_ptr<pmd::Port>> ports_;
  Timers timers_;
  Fd alarm_;
  Fd epoll_;
  Mailbox mailbox_;
};

}  // namespace railyard
