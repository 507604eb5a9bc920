#pragma once

#include <memory>

#include <rte_mempool.h>

#include <railyard/result.hpp>

namespace railyard {

/// Which thread asks a pool: its owner has a cache, and the others go straight to the shared ring.
enum class Caller : bool { other, owner };

/// A fixed number of equal, cache-aligned pieces of EAL memory. Any thread may take and give.
class Pool {
 public:
  static Result<Pool> create(unsigned count, std::size_t size, int numa_node);

  Pool() = default;

  /// Null if the pool is empty.
  void* take(Caller caller) {
    void* item = nullptr;
    if (rte_mempool_generic_get(pool_.get(), &item, 1, cache_for(caller)) != 0) {
      return nullptr;
    }
    hand_over(item, Direction::taken);
    return item;
  }

  void give(void* item, Caller caller) {
    hand_over(item, Direction::given);
    rte_mempool_generic_put(pool_.get(), &item, 1, cache_for(caller));
  }

 private:
  struct Deleter {
    void operator()(rte_mempool* pool) const;
    void operator()(rte_mempool_cache* cache) const;
  };
  enum class Direction : bool { taken, given };

  [[nodiscard]] rte_mempool_cache* cache_for(Caller caller) const {
    return caller == Caller::owner ? cache_.get() : nullptr;
  }

  /// States the ordering that the pool's ring gives, for tools that cannot see inside DPDK. On
  /// x86-64 these are a plain load and store.
  static void hand_over(void* item, Direction direction) {
    auto* const word = static_cast<std::uintptr_t*>(item);
    if (direction == Direction::given) {
      __atomic_store_n(word, 0, __ATOMIC_RELEASE);
    } else {
      (void)__atomic_load_n(word, __ATOMIC_ACQUIRE);
    }
  }

  std::unique_ptr<rte_mempool, Deleter> pool_;
  std::unique_ptr<rte_mempool_cache, Deleter> cache_;
};

}  // namespace railyard
