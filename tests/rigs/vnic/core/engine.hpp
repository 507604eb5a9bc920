// Runs the devices of one process.
#pragma once

#include <poll.h>

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "core/system.hpp"

namespace vnic {

/// The moving part of a kind of device.
class Transport {
 public:
  virtual ~Transport() = default;
  /// Looks at doorbells and arrivals, and says whether there was work.
  virtual bool step() = 0;
  /// Readable when something has arrived.
  [[nodiscard]] virtual int descriptor() const = 0;
  /// How long to sleep, after being idle for so long. What changes only in memory, such as a
  /// doorbell that is rung without a verbs call, is found by looking again.
  [[nodiscard]] virtual std::chrono::nanoseconds watch(std::chrono::nanoseconds idle) const;
};

/// Hides the thread's work from ThreadSanitizer, as hardware is hidden. Otherwise DMA would look
/// like a race, and the model's lock would hide the program's own races.
class Unseen {
 public:
  Unseen();
  Unseen(const Unseen&) = delete;
  Unseen& operator=(const Unseen&) = delete;
  ~Unseen();
};

/// A thread that spins on a completion queue does the devices' work itself, so that no round trip
/// waits for the scheduler. While none does, the engine's own thread takes over, and sleeps when
/// idle. Like hardware, it runs until the process ends.
class Engine {
 public:
  using Clock = std::chrono::steady_clock;

  /// All state of the model is touched under this lock.
  class Lock {
   public:
    explicit Lock(Engine& engine);

   private:
    Unseen unseen_;
    std::unique_lock<std::mutex> lock_;
  };

  Engine();

  // Under the lock.
  void add(Transport& transport);
  bool step();
  /// The time at which the step began.
  [[nodiscard]] Clock::time_point now() const { return now_; }
  /// Actions that are due together run in the order given.
  void after(Clock::duration delay, std::function<void()> action);

  // From the program's threads.
  /// Takes the lock if it is free.
  void on_poll();
  void on_doorbell();
  void on_arm();

 private:
  [[noreturn]] void run();
  /// Adds what to wait for, and shortens `limit` to the next timer.
  Clock::duration prepare_sleep(std::vector<pollfd>& descriptors, Clock::duration limit) const;
  void wake() const;

  std::mutex mutex_;
  std::atomic<unsigned> waiters_ = 0;  // spinners give way to them
  std::vector<Transport*> transports_;
  std::multimap<Clock::time_point, std::function<void()>> timers_;
  Clock::time_point now_ = Clock::now();
  Clock::time_point last_work_ = now_;
  Fd alarm_;
  std::atomic<unsigned> recent_polls_ = 0;
  std::atomic<bool> on_watch_ = false;
  std::atomic<bool> standing_by_ = false;
};

}  // namespace vnic
