#pragma once

#include <sys/mman.h>

#include <cstring>
#include <memory>
#include <vector>

#include "base/codec.hpp"
#include "tcp_pmd/wire.hpp"

namespace railyard::tcp {

/// One direction's buffer, with room for a whole tail. Small messages touch only its first pages,
/// and the others cost no memory.
struct Block : std::array<std::byte, max_tail_size + 256 * kib> {
  // Each has a mapping of its own, since malloc may keep the pages of a freed block resident.
  static void* operator new(std::size_t size) {
    void* const start =
        ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start != MAP_FAILED ? start : throw std::bad_alloc();
  }
  static void operator delete(void* start) { ::munmap(start, sizeof(Block)); }
};

/// A port's spare blocks. The last one returned is lent first, while it is still in the cache.
class BlockPool {
 public:
  std::unique_ptr<Block> take() {
    if (spare_.empty()) [[unlikely]] {
      return std::make_unique_for_overwrite<Block>();
    }
    auto block = std::move(spare_.back());
    spare_.pop_back();
    return block;
  }
  void give_back(std::unique_ptr<Block> block) { spare_.push_back(std::move(block)); }

  /// Frees all but a few of the spare blocks.
  void trim() {
    constexpr std::size_t kept = 4;
    if (spare_.size() > kept) {
      spare_.resize(kept);
    }
  }

 private:
  std::vector<std::unique_ptr<Block>> spare_;
};

/// A window on one direction of a stream. A byte's address and its offset in the stream are equal
/// modulo `alignment`, so frames are built and read in place.
class StreamBuffer {
 public:
  [[nodiscard]] std::size_t size() const { return end_ - begin_; }
  [[nodiscard]] bool empty() const { return begin_ == end_; }
  [[nodiscard]] Bytes bytes() const {
    return empty() ? Bytes() : Bytes(block_->data() + begin_, size());
  }

  /// Makes `room` bytes free at `end`. Only this and `compact` move buffered bytes.
  void reserve(BlockPool& pool, std::size_t room) {
    if (empty() || block_->size() - end_ < room) {
      compact(pool);
    }
  }
  /// Makes all of a block free at `end`, but for the buffered bytes.
  void compact(BlockPool& pool) {
    if (!block_) {
      block_ = pool.take();
    }
    const std::size_t old_begin = begin_;
    rewind();
    if (!empty() && begin_ != old_begin) {
      std::memmove(block_->data() + begin_, block_->data() + old_begin, size());
    }
  }
  [[nodiscard]] std::byte* begin() const { return block_->data() + begin_; }
  [[nodiscard]] std::byte* end() const { return block_->data() + end_; }
  void produce(std::size_t count) { end_ += count; }
  void append(Bytes bytes) {
    copy_bytes(end(), bytes);
    produce(bytes.size());
  }

  /// Drops up to `count` bytes, and says how many.
  std::size_t consume(std::size_t count) {
    count = std::min(count, size());
    begin_ += count;
    return count;
  }
  /// Accounts for bytes that passed directly to or from the socket while the buffer was empty.
  void bypass(std::size_t count) { begin_ = end_ = (end_ + count) % alignment; }

  void release_if_empty(BlockPool& pool) {
    if (block_ && empty()) {
      pool.give_back(std::move(block_));
    }
  }

 private:
  void rewind() {
    const std::size_t shift = begin_ - begin_ % alignment;
    begin_ -= shift;
    end_ -= shift;
  }

  std::unique_ptr<Block> block_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

}  // namespace railyard::tcp
