#include "memory/blocks.hpp"

#include <algorithm>
#include <bit>
#include <new>

namespace railyard {
namespace {

constexpr std::array<unsigned, 2> pooled_counts = {4096, 1280};
constexpr unsigned most_cached_of_one_size = 1023;
constexpr std::align_val_t alignment{alignof(Block)};

void* from_heap(std::size_t capacity) {
  return ::operator new(sizeof(Block) + capacity, alignment, std::nothrow);
}

void to_heap(void* memory) { ::operator delete(memory, alignment); }

}  // namespace

Result<std::shared_ptr<BlockPool>> BlockPool::create(std::size_t send_budget,
                                                     std::size_t receive_budget, int numa_node) {
  auto self = std::make_shared<BlockPool>(send_budget, receive_budget);
  for (std::size_t index = 0; index < pooled_capacities.size(); ++index) {
    auto pool = Pool::create(pooled_counts.at(index), sizeof(Block) + pooled_capacities.at(index),
                             numa_node);
    if (!pool) {
      return pool.error();
    }
    self->pools_.at(index) = std::move(*pool);
  }
  for (Ring<Block>& cache : self->caches_) {
    auto ring = Ring<Block>::create(most_cached_of_one_size, Consumers::many, numa_node);
    if (!ring) {
      return ring.error();
    }
    cache = std::move(*ring);
  }
  return self;
}

BlockPtr BlockPool::take(std::size_t size, Charge charge) {
  if (size <= pooled_capacities.back()) {
    const std::size_t index = size <= pooled_capacities.front() ? 0 : 1;
    if (void* const memory = pools_[index].take(owner.caller())) {
      return BlockPtr(::new (memory) Block{this, size, pooled_capacities[index], Block::Home::pool,
                                           1, std::move(charge)});
    }
  }
  // Credits, queue depths and budgets bound what is taken, so an empty pool is no reason to refuse.
  // A small block is then no larger than it must be, since it is charged by its size.
  const std::size_t capacity = size <= pooled_capacities.back() ? size : std::bit_ceil(size);
  void* const memory = take_from_heap(capacity);
  if (memory == nullptr) {
    return {};
  }
  return BlockPtr(::new (memory)
                      Block{this, size, capacity, Block::Home::heap, 1, std::move(charge)});
}

void* BlockPool::take_from_heap(std::size_t capacity) {
  void* const memory = take_large(capacity);
  if (memory == nullptr && cached_bytes_ != 0 &&
      cached_bytes_ + sending.total() + receiving.total() > sending.limit + receiving.limit) {
    trim();  // Blocks of other sizes must not come on top of the budgets.
  }
  return memory != nullptr ? memory : from_heap(capacity);
}

Ring<Block>* BlockPool::cache_for(std::size_t capacity) {
  const auto shift = static_cast<unsigned>(std::countr_zero(capacity));
  const bool cached = shift >= smallest_cached_shift && shift <= largest_cached_shift;
  return cached ? &caches_[shift - smallest_cached_shift] : nullptr;
}

Block* BlockPool::take_large(std::size_t capacity) {
  Ring<Block>* const cache = cache_for(capacity);
  Block* const block = cache != nullptr ? cache->pop() : nullptr;
  if (block != nullptr) {
    cached_bytes_ -= capacity;
  }
  return block;
}

void BlockPool::give(Block* block) {
  const std::size_t capacity = block->capacity;
  Block::Home home = block->home.load(std::memory_order_acquire);
  if (home == Block::Home::pool) {
    pools_[capacity == pooled_capacities.front() ? 0 : 1].give(block, owner.caller());
    return;
  }
  if (home == Block::Home::keeper &&
      block->home.compare_exchange_strong(home, Block::Home::back_at_keeper)) {
    return;
  }
  Ring<Block>* const cache = cache_for(capacity);
  if (cache != nullptr && cached_bytes_ < sending.limit + receiving.limit) {
    cached_bytes_ += capacity;
    if (cache->push(block)) {
      return;
    }
    cached_bytes_ -= capacity;
  }
  to_heap(block);
}

void BlockPool::trim() {
  for (unsigned shift = smallest_cached_shift; shift <= largest_cached_shift && cached_bytes_ != 0;
       ++shift) {
    while (Block* const block = take_large(std::size_t{1} << shift)) {
      to_heap(block);
    }
  }
}

KeptBlock::KeptBlock(std::shared_ptr<BlockPool> pool, std::size_t capacity)
    : pool_(std::move(pool)) {
  if (void* const memory = pool_->take_from_heap(capacity)) {
    block_ = ::new (memory) Block{pool_.get(), 0, capacity, Block::Home::back_at_keeper};
  }
}

KeptBlock::~KeptBlock() {
  if (block_ != nullptr &&
      block_->home.exchange(Block::Home::heap) == Block::Home::back_at_keeper) {
    pool_->give(block_);
  }
}

BlockPtr KeptBlock::lend(std::size_t size, Charge charge) {
  const std::size_t capacity = block_->capacity;
  return BlockPtr(
      ::new (block_) Block{pool_.get(), size, capacity, Block::Home::keeper, 1, std::move(charge)});
}

void BlockReleaser::operator()(Block* block) const {
  if (block->references.load(std::memory_order_acquire) != 1 &&
      block->references.fetch_sub(1) != 1) {
    return;
  }
  // The charge outlives the call below, since it may be what keeps the pool alive.
  const Charge charge = std::move(block->charge);
  block->pool->give(block);
}

}  // namespace railyard
