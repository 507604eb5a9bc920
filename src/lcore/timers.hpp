#pragma once

#include <vector>

#include <railyard/types.hpp>

#include "base/immovable.hpp"

namespace railyard {

class Timers;

/// Lives inside what it times, and stops when destroyed.
class Timer : Immovable {
 public:
  template <auto method, class Owner>
  static Timer calling(Owner* owner) {
    return {[](void* self) { (static_cast<Owner*>(self)->*method)(); }, owner};
  }
  ~Timer() { stop(); }

  [[nodiscard]] bool running() const { return timers_ != nullptr; }
  inline void stop();

 private:
  friend class Timers;
  Timer(void (*fire)(void*), void* owner) : fire_(fire), owner_(owner) {}

  void (*fire_)(void*);
  void* owner_;
  Timers* timers_ = nullptr;
  std::size_t position_ = 0;
};

/// One worker's timers: a binary heap that allocates only to grow.
class Timers : Immovable {
 public:
  explicit Timers(std::size_t expected) { heap_.reserve(expected); }

  /// Moves a timer that is already running.
  void start(Timer& timer, Deadline when);
  [[nodiscard]] Deadline next() const { return heap_.empty() ? no_deadline : heap_.front().when; }
  /// Fires a bounded number of those that are due.
  std::size_t fire(Deadline now);

 private:
  friend class Timer;
  struct Entry {
    Deadline when;
    Timer* timer;
  };

  void remove(Timer& timer);
  void settle(std::size_t position, Entry entry);

  std::vector<Entry> heap_;
};

void Timer::stop() {
  if (running()) {
    timers_->remove(*this);
  }
}

}  // namespace railyard
