#pragma once

// The library's own buffers: queued payloads, held frames, and messages being assembled or
// retained.

#include <array>
#include <atomic>
#include <memory>

#include "base/immovable.hpp"
#include "base/units.hpp"
#include "lcore/owner.hpp"
#include "memory/budget.hpp"
#include "rings/pool.hpp"
#include "rings/ring.hpp"

namespace railyard {

class BlockPool;

/// The header in front of a buffer's bytes.
struct alignas(cache_line) Block {
  /// Where it goes when it is released. The last two are a `KeptBlock`'s, in use and not.
  enum class Home : std::uint8_t { pool, heap, keeper, back_at_keeper };

  /// Finds the block whose `bytes` gave `all`.
  static Block& holding(Bytes all) {
    return *(reinterpret_cast<Block*>(const_cast<std::byte*>(all.data())) - 1);
  }

  BlockPool* pool = nullptr;
  std::size_t size = 0;
  std::size_t capacity = 0;
  std::atomic<Home> home = Home::pool;
  std::atomic<unsigned> references = 1;
  /// Keeps the pool alive. A block with none must not outlive its pool.
  Charge charge{};

  MutableBytes bytes() { return {reinterpret_cast<std::byte*>(this + 1), size}; }
};
static_assert(sizeof(Block) == cache_line);

struct BlockReleaser {
  void operator()(Block* block) const;
};
using BlockPtr = std::unique_ptr<Block, BlockReleaser>;

/// Gives out blocks: small ones from pools, and large ones from the heap, through a cache. Any
/// thread may take and release them, and in steady state neither allocates.
class BlockPool : Immovable {
 public:
  static Result<std::shared_ptr<BlockPool>> create(std::size_t send_budget,
                                                   std::size_t receive_budget, int numa_node);
  BlockPool(std::size_t send_budget, std::size_t receive_budget)
      : sending{send_budget, send_allowance}, receiving{receive_budget, 0} {}
  ~BlockPool() { trim(); }

  /// Takes a block that counts against `charge`. It is null if the system is out of memory.
  BlockPtr take(std::size_t size, Charge charge);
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
  friend class KeptBlock;

  /// A peer that is stuck keeps what was copied for it, and must not shut a healthy one out.
  static constexpr std::size_t send_allowance = 256 * kib;
  static constexpr std::array<std::size_t, 2> pooled_capacities = {256, 8 * kib + 256};
  static constexpr unsigned smallest_cached_shift = 14;
  static constexpr unsigned largest_cached_shift = 30;

  void* take_from_heap(std::size_t capacity);
  Block* take_large(std::size_t capacity);
  void give(Block* block);
  Ring<Block>* cache_for(std::size_t capacity);

  std::array<Pool, pooled_capacities.size()> pools_;
  std::array<Ring<Block>, largest_cached_shift - smallest_cached_shift + 1> caches_;
  std::atomic<std::size_t> cached_bytes_ = 0;
};

/// A block that comes back here whenever it is released, so that it can stay registered. It may be
/// destroyed while the block is out.
class KeptBlock : Immovable {
 public:
  /// `capacity` is a power of two.
  KeptBlock(std::shared_ptr<BlockPool> pool, std::size_t capacity);
  ~KeptBlock();

  /// False if the system was out of memory.
  explicit operator bool() const { return block_ != nullptr; }
  [[nodiscard]] MutableBytes all() const { return {block_->bytes().data(), block_->capacity}; }
  [[nodiscard]] bool is_back() const { return block_->home == Block::Home::back_at_keeper; }
  /// The block must be back.
  BlockPtr lend(std::size_t size, Charge charge);

 private:
  std::shared_ptr<BlockPool> pool_;
  Block* block_ = nullptr;
};

}  // namespace railyard
