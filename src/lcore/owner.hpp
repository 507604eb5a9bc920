#pragma once

#include <atomic>

#include "base/counter.hpp"
#include "base/cpu.hpp"
#include "rings/pool.hpp"

namespace railyard {

/// Which thread, if any, is a given worker.
class Owner {
 public:
  void become() { set(this_thread_tag()); }
  void resign() { set(nullptr); }

  [[nodiscard]] bool is_caller() const {
    return thread_.load(std::memory_order_relaxed) == this_thread_tag();
  }
  [[nodiscard]] Caller caller() const { return is_caller() ? Caller::owner : Caller::other; }

  /// Whether the caller is the worker, and is not in the middle of building a frame.
  [[nodiscard]] bool may_transmit() const {
    return transmitter_.load(std::memory_order_relaxed) == this_thread_tag();
  }
  /// The worker says whether it is, before and after it lets the application write one.
  void set_building_frame(bool building) {
    transmitter_.store(building ? nullptr : this_thread_tag(), std::memory_order_relaxed);
  }

 private:
  void set(const void* thread) {
    thread_.store(thread, std::memory_order_relaxed);
    transmitter_.store(thread, std::memory_order_relaxed);
  }

  std::atomic<const void*> thread_ = nullptr;
  std::atomic<const void*> transmitter_ = nullptr;
};

/// A count that any thread can change and read, at no locked instruction to the owner.
class SplitCounter {
 public:
  void add(std::int64_t amount, Caller caller) {
    if (caller == Caller::owner) {
      owners_.add(static_cast<std::uint64_t>(amount));
    } else {
      others_.fetch_add(static_cast<std::uint64_t>(amount), std::memory_order_relaxed);
    }
  }

  /// Exact on the owner while no other thread is adding.
  [[nodiscard]] std::int64_t get() const {
    return static_cast<std::int64_t>(owners_.get() + others_.load(std::memory_order_relaxed));
  }

 private:
  Counter owners_;
  std::atomic<std::uint64_t> others_ = 0;
};

}  // namespace railyard
