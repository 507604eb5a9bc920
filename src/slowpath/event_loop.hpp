#pragma once

#include <sys/epoll.h>

#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

#include "base/fd.hpp"
#include "base/immovable.hpp"
#include "slowpath/inbox.hpp"

namespace railyard {

/// The slow path's descriptors and timers. One thread owns it; others reach it through `inbox()`.
/// No callback may block.
class EventLoop : Immovable {
 public:
  /// Ends a watch, a timer or a task when destroyed, also from inside its own callback. Must not
  /// outlive the loop, nor a watch its descriptor.
  class Subscription {
   public:
    Subscription() = default;
    Subscription(Subscription&& other) noexcept
        : loop_(std::exchange(other.loop_, nullptr)), id_(other.id_) {}
    Subscription& operator=(Subscription&& other) noexcept;
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    ~Subscription() { reset(); }

    void reset();
    /// Makes a watch wait for other events from now on.
    void change(std::uint32_t events);

   private:
    friend class EventLoop;
    Subscription(EventLoop& loop, std::uint64_t id) : loop_(&loop), id_(id) {}

    EventLoop* loop_ = nullptr;
    std::uint64_t id_ = 0;
  };

  static Result<std::unique_ptr<EventLoop>> create();
  EventLoop(Fd epoll, std::shared_ptr<Inbox> inbox);
  ~EventLoop();

  /// Watches a descriptor, level-triggered. If the kernel refuses, `on_ready` gets `EPOLLERR` once.
  [[nodiscard]] Subscription watch(int fd, std::uint32_t events,
                                   Function<void(std::uint32_t events)> on_ready);
  /// Starts a timer that fires once.
  [[nodiscard]] Subscription after(Duration wait, Function<void()> on_time);
  /// Queues a costly task. A turn runs only one, that with the earliest `since`, so that a storm of
  /// them delays nothing else by more than that one.
  [[nodiscard]] Subscription defer(Deadline since, Function<void()> task);

  /// The loop's clock, which timers follow. It stands still while the process is stopped or
  /// starved, so that such time counts against no peer.
  [[nodiscard]] Deadline now() const { return now_; }
  [[nodiscard]] const std::shared_ptr<Inbox>& inbox() const { return inbox_; }

  /// Waits for up to `longest_wait`, then runs what is ready.
  void run_once(Duration longest_wait);

 private:
  using TimerQueue = std::multimap<Deadline, std::uint64_t>;
  struct Entry {
    int fd = -1;
    TimerQueue* queue = nullptr;  ///< null for a watch
    TimerQueue::iterator place{};
    Function<void(std::uint32_t)> callback;
  };

  Subscription enqueue(TimerQueue& queue, Deadline when, Function<void()> task);
  void run_first(const TimerQueue& queue);
  void remove(std::uint64_t id);
  void advance_clock(Duration expected);
  void fire_timers();

  Fd epoll_;
  std::shared_ptr<Inbox> inbox_;
  // The entries are shared, so that a callback survives ending its own subscription.
  std::unordered_map<std::uint64_t, std::shared_ptr<Entry>> entries_;
  TimerQueue timers_;
  TimerQueue deferred_;
  std::uint64_t last_id_ = 0;
  Deadline now_ = Clock::now();
  Deadline clock_read_ = now_;
  Subscription inbox_watch_;
};

using Subscription = EventLoop::Subscription;

}  // namespace railyard
