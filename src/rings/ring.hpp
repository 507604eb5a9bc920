#pragma once

#include <memory>
#include <span>

#include <rte_ring.h>

#include <railyard/result.hpp>

#include "rings/numa_memory.hpp"

namespace railyard {

enum class Consumers : bool { one, many };

using RawRing = std::unique_ptr<rte_ring, NumaMemoryDeleter>;

Result<RawRing> create_raw_ring(unsigned capacity, Consumers consumers, int numa_node);

/// A lock-free queue of pointers. Any thread may push. It does not own the items.
template <class T>
class Ring {
 public:
  static Result<Ring> create(unsigned capacity, Consumers consumers, int numa_node) {
    auto ring = create_raw_ring(capacity, consumers, numa_node);
    if (!ring) {
      return ring.error();
    }
    return Ring(std::move(*ring));
  }

  Ring() = default;

  /// False if the ring is full.
  [[nodiscard]] bool push(T* item) { return rte_ring_enqueue(ring_.get(), item) == 0; }
  /// Null if the ring is empty.
  T* pop() {
    void* item = nullptr;
    rte_ring_dequeue(ring_.get(), &item);
    return static_cast<T*>(item);
  }
  /// Fills the front of `items`, and returns that part.
  std::span<T*> pop(std::span<T*> items) {
    return items.first(rte_ring_dequeue_burst(ring_.get(), reinterpret_cast<void**>(items.data()),
                                              static_cast<unsigned>(items.size()), nullptr));
  }

  [[nodiscard]] bool empty() const {
    // rte_ring_empty reads these with plain loads.
    return __atomic_load_n(&ring_->prod.tail, __ATOMIC_RELAXED) ==
           __atomic_load_n(&ring_->cons.tail, __ATOMIC_RELAXED);
  }

 private:
  explicit Ring(RawRing ring) : ring_(std::move(ring)) {}

  RawRing ring_;
};

}  // namespace railyard
