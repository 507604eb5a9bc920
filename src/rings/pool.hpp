#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <railyard/result.hpp>

#include "base/cpu.hpp"
#include "rings/numa_memory.hpp"

namespace railyard {

/// Which thread asks a pool: its owner has a cache, and the others go straight to the shared stack.
enum class Caller : bool { other, owner };

/// A fixed number of equal, cache-aligned pieces of memory. Any thread may take and give.
///
/// Application threads can be preempted anywhere. In an `rte_mempool`'s ring that makes all the
/// others spin, the worker included, so the free pieces are kept on a lock-free stack instead.
class Pool {
 public:
  static Result<Pool> create(unsigned count, std::size_t size, int numa_node);

  Pool() = default;

  /// Null if the pool is empty.
  void* take(Caller caller) {
    if (caller == Caller::other) {
      void* item = nullptr;
      return pop({&item, 1}) != 0 ? item : nullptr;
    }
    if (cached_ == 0) [[unlikely]] {
      cached_ = pop({cache_.data(), batch_});
    }
    return cached_ != 0 ? cache_[--cached_] : nullptr;
  }

  void give(void* item, Caller caller) {
    if (caller == Caller::other) {
      push({&item, 1});
      return;
    }
    if (cached_ == 2 * batch_) [[unlikely]] {
      cached_ = batch_;
      push({&cache_[batch_], batch_});
    }
    cache_[cached_++] = item;
  }

  /// The piece with this index, whether or not it is free.
  [[nodiscard]] void* at(std::uint32_t index) const { return memory_.get() + index * stride_; }

 private:
  static constexpr std::size_t largest_batch = 32;
  static constexpr std::uint32_t none = UINT32_MAX;

  struct alignas(cache_line) Stack {
    /// `changes` tells a thread that the top has been popped and pushed again since it looked.
    struct alignas(std::uint64_t) Top {
      std::uint32_t index;
      std::uint32_t changes;
    };

    explicit Stack(unsigned count) : below(count) {}

    std::atomic<Top> top;
    std::vector<std::atomic<std::uint32_t>> below;
  };

  /// Fills the front of `items`, and says how many there were.
  std::size_t pop(std::span<void*> items);
  void push(std::span<void* const> items);

  NumaMemory memory_;
  std::size_t stride_ = 0;
  std::unique_ptr<Stack> stack_;

  // The owner writes these for each piece, so they are kept off the line that others read.
  alignas(cache_line) std::size_t batch_ = 0;
  std::size_t cached_ = 0;
  std::array<void*, 2 * largest_batch> cache_{};
};

}  // namespace railyard
