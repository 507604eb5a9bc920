#pragma once

#include <array>
#include <atomic>
#include <thread>
#include <utility>

#include "base/immovable.hpp"

namespace railyard::path_cache {

/// A value that one thread replaces and any thread reads, with no lock. Unlike `rte_rcu_qsbr` it
/// needs no list of the readers, which here are the application's threads.
template <class Value>
class DoubleBuffered : Immovable {
  struct Slot {
    Value value{};
    mutable std::atomic<unsigned> readers = 0;
  };

 public:
  /// `replace` waits for a reader, so one must never span a call to the application.
  class Reader : Immovable {
   public:
    explicit Reader(const DoubleBuffered& source) : slot_(source.current_.load()) {
      // These are sequentially consistent, so either `replace` sees this reader or it sees the new
      // slot.
      for (slot_->readers.fetch_add(1); slot_ != source.current_.load();) {
        slot_->readers.fetch_sub(1);
        slot_ = source.current_.load();
        slot_->readers.fetch_add(1);
      }
    }
    ~Reader() { slot_->readers.fetch_sub(1); }

    const Value& operator*() const { return slot_->value; }
    const Value* operator->() const { return &slot_->value; }

   private:
    const Slot* slot_;
  };

  /// On return the old value has been destroyed.
  void replace(Value value) {
    Slot& old = *current_.load();
    Slot& spare = &old == slots_.data() ? slots_.back() : slots_.front();
    spare.value = std::move(value);
    current_.store(&spare);
    while (old.readers.load() != 0) {
      std::this_thread::yield();
    }
    old.value = {};
  }

 private:
  std::array<Slot, 2> slots_;
  std::atomic<Slot*> current_ = slots_.data();
};

}  // namespace railyard::path_cache
