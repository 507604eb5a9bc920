#pragma once

// A driver's `Buffer` is made from an `ibv_sge`, and has a pointer `next`, by which it is in one
// pool or list at a time.

#include <deque>
#include <utility>

#include "verbs/buffer_supply.hpp"

namespace railyard::verbs {

/// Send buffers, oldest first.
template <class Buffer>
class SendList {
 public:
  [[nodiscard]] bool empty() const { return front_ == nullptr; }
  [[nodiscard]] Buffer* front() const { return front_; }
  void push_back(Buffer& buffer) {
    buffer.next = nullptr;
    (empty() ? front_ : back_->next) = &buffer;
    back_ = &buffer;
  }

  // The list must not be empty.
  [[nodiscard]] Buffer& back() const { return *back_; }
  Buffer& pop_front() { return *std::exchange(front_, front_->next); }

 private:
  Buffer* front_ = nullptr;
  Buffer* back_ = nullptr;
};

/// The send buffers that a port's lanes share. It doubles when three quarters are in use. The
/// worker owns it.
template <class Buffer>
class SendPool : Immovable {
 public:
  explicit SendPool(std::shared_ptr<BufferSupply> supply) : supply_(std::move(supply)) {
    adopt_new();
  }

  /// Gives a buffer to a lane that has `held` already, or null. A device takes seconds to give up
  /// on a dead peer, and that must not stop the others. So of what the pool may grow to, a lane
  /// must leave as many as it holds, and a quarter. A quarter of the present buffers is also a
  /// reserve: half of it for lanes that have few, and half for those that have none.
  Buffer* take(unsigned held) {
    if (free_count_ <= reserve_ || free_count_ + slack_ <= std::int64_t{held}) [[unlikely]] {
      if (free_count_ <= reserve_) {
        supply_->grow_to(2 * static_cast<unsigned>(all_.size()));
      }
      if (held >= few || free_count_ <= (held == 0 ? 0 : reserve_ / 2)) {
        return nullptr;
      }
    }
    --free_count_;
    return std::exchange(free_, free_->next);
  }
  void give(Buffer& buffer) {
    buffer.next = std::exchange(free_, &buffer);
    ++free_count_;
  }

  /// Adds what the supply has registered, and says whether there was any. Call it when woken.
  bool adopt_new() {
    const std::vector<ibv_sge> added = supply_->take_new();
    for (const ibv_sge& memory : added) {
      give(all_.emplace_back(memory));
    }
    reserve_ = std::ssize(all_) / 4;
    slack_ = supply_->most() - supply_->most() / 4 - std::ssize(all_);
    return !added.empty();
  }

 private:
  static constexpr unsigned few = 8;

  Buffer* free_ = nullptr;
  std::int64_t free_count_ = 0;
  std::int64_t reserve_ = 0;
  std::int64_t slack_ = 0;  ///< the buffers that may yet be added, less a quarter of the most
  std::shared_ptr<BufferSupply> supply_;
  std::deque<Buffer> all_;
};

}  // namespace railyard::verbs
