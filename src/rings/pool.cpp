#include "rings/pool.hpp"

#include <algorithm>

#include "base/units.hpp"

namespace railyard {

Result<Pool> Pool::create(unsigned count, std::size_t size, int numa_node) {
  Pool pool;
  pool.stride_ = round_up(size, cache_line);
  auto memory = allocate_numa_memory(count * pool.stride_, numa_node, "a pool");
  if (!memory) {
    return memory.error();
  }
  pool.memory_ = std::move(*memory);
  pool.batch_ = std::clamp<std::size_t>(count / 16, 1, largest_batch);
  pool.stack_ = std::make_unique<Stack>(count);
  for (std::uint32_t index = 0; index < count; ++index) {
    pool.stack_->below[index] = index + 1 < count ? index + 1 : none;
  }
  pool.stack_->top = {0, 0};
  return pool;
}

std::size_t Pool::pop(std::span<void*> items) {
  // Each read of the top pairs with the release in `push`.
  for (Stack::Top top = stack_->top.load(std::memory_order_acquire);;) {
    std::size_t count = 0;
    std::uint32_t index = top.index;
    for (; count < items.size() && index != none; ++count) {
      items[count] = at(index);
      index = stack_->below[index].load(std::memory_order_relaxed);
    }
    if (count == 0 || stack_->top.compare_exchange_weak(top, {index, top.changes + 1},
                                                        std::memory_order_acquire)) {
      return count;
    }
  }
}

void Pool::push(std::span<void* const> items) {
  const auto index_of = [this](void* item) {
    const auto offset = static_cast<std::size_t>(static_cast<std::byte*>(item) - memory_.get());
    return static_cast<std::uint32_t>(offset / stride_);
  };
  const std::uint32_t lowest = index_of(items.front());
  std::uint32_t highest = lowest;
  for (void* const item : items.subspan(1)) {
    const std::uint32_t index = index_of(item);
    stack_->below[index].store(std::exchange(highest, index), std::memory_order_relaxed);
  }
  Stack::Top top = stack_->top.load(std::memory_order_relaxed);
  do {
    stack_->below[lowest].store(top.index, std::memory_order_relaxed);
  } while (!stack_->top.compare_exchange_weak(
      top, {highest, top.changes + 1}, std::memory_order_release, std::memory_order_relaxed));
}

}  // namespace railyard
