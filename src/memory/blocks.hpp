#pragma once

// The library's own buffers: queued payloads, held frames, and messages being assembled or
// retained.

#include <array>
#include <atomic>
#include <memory>

#include "base/immovable.hpp"
#include "base/units.hpp"
#include "lcore/owner.hpp"
#include "rings/pool.hpp"
#include "rings/ring.hpp"

namespace railyard {

class BlockPool;

/// A limit on bytes that one worker's sessions share. Any thread may use it.
struct Budget {
  const std::size_t limit;
  std::atomic<std::size_t> used = 0;
};

/// One session's share of a budget. It keeps the pool, and so the budget, alive.
class Account {
 public:
  Account(std::shared_ptr<BlockPool> pool, Budget& budget)
      : pool_(std::move(pool)), budget_(budget) {}

  /// A session may hold as much as it leaves free for the others, and always one message: so no
  /// number of stuck sessions can shut a healthy one out.
  [[nodiscard]] bool has_room(std::size_t size) const {
    const std::size_t own = used();
    return own == 0 || own + size + budget_.used.load(std::memory_order_relaxed) <= budget_.limit;
  }
  [[nodiscard]] std::size_t used() const { return used_.load(std::memory_order_relaxed); }

  void charge(std::size_t size) {
    used_.fetch_add(size, std::memory_order_relaxed);
    budget_.used.fetch_add(size, std::memory_order_relaxed);
  }
  void refund(std::size_t size) { charge(0 - size); }

 private:
  std::atomic<std::size_t> used_ = 0;
  std::shared_ptr<BlockPool> pool_;
  Budget& budget_;
};

/// The header in front of a buffer's bytes.
struct alignas(cache_line) Block {
  BlockPool* pool = nullptr;
  std::size_t size = 0;
  std::size_t capacity = 0;
  bool from_heap = false;
  std::atomic<unsigned> references = 1;
  /// Null if it is charged to no one. Then it must not outlive its pool.
  std::shared_ptr<Account> account{};

  MutableBytes bytes() { return {reinterpret_cast<std::byte*>(this + 1), size}; }
};

struct BlockReleaser {
  void operator()(Block* block) const;
};
using BlockPtr = std::unique_ptr<Block, BlockReleaser>;

/// Small blocks come from pools, and large ones from the heap, through a cache. Any thread
/// may take and release; in steady state neither allocates.
class BlockPool : Immovable {
 public:
  static Result<std::shared_ptr<BlockPool>> create(std::size_t send_budget,
                                                   std::size_t receive_budget, int numa_node);
  BlockPool(std::size_t send_budget, std::size_t receive_budget)
      : sending{send_budget}, receiving{receive_budget} {}
  ~BlockPool() { trim(); }

  /// Null if the system is out of memory.
  BlockPtr take(std::size_t size, const std::shared_ptr<Account>& account);
  BlockPtr take(std::size_t size) {
    constexpr std::size_t smallest = pooled_capacities.front();
    void* const memory = size <= smallest ? pools_.front().take(owner.caller()) : nullptr;
    return memory != nullptr ? BlockPtr(::new (memory) Block{this, size, smallest})
                             : take(size, {});
  }
  /// Gives the cached large blocks back to the system.
  void trim();

  Owner owner;
  Budget sending;
  Budget receiving;

 private:
  friend struct BlockReleaser;

  static constexpr std::array<std::size_t, 2> pooled_capacities = {256, 8 * kib + 256};
  static constexpr unsigned smallest_cached_shift = 14;
  static constexpr unsigned largest_cached_shift = 30;

  Block* take_large(std::size_t capacity);
  void give(Block* block);
  Ring<Block>* cache_for(std::size_t capacity);

  std::array<Pool, pooled_capacities.size()> pools_;
  std::array<Ring<Block>, largest_cached_shift - smallest_cached_shift + 1> caches_;
  std::atomic<std::size_t> cached_bytes_ = 0;
};

}  // namespace railyard
