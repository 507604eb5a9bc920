#pragma once

#include "base/codec.hpp"
#include "base/list.hpp"
#include "memory/blocks.hpp"

namespace railyard {

/// The base of a record about a frame that must wait. It shares one block with the frame's copy.
struct FrameBuffer : ListHook<> {
  Block* storage = nullptr;
  Bytes bytes{};
};

/// A list that owns its buffers.
template <class T>
class FrameList : public List<T> {
 public:
  FrameList() = default;
  ~FrameList() { clear(); }

  /// Appends a copy of `bytes`, or returns null if the system is out of memory.
  T* add(BlockPool& pool, Bytes bytes) {
    T* const frame = add_blank(pool, bytes.size());
    if (frame != nullptr) {
      copy_bytes(room_of(*frame), bytes);
    }
    return frame;
  }
  /// Appends a frame whose `room_of` the caller fills.
  T* add_blank(BlockPool& pool, std::size_t size) {
    BlockPtr block = pool.take(sizeof(T) + size);
    if (!block) {
      return nullptr;
    }
    std::byte* const memory = block->bytes().data();
    T* const frame = ::new (memory) T;
    frame->bytes = {memory + sizeof(T), size};
    frame->storage = block.release();
    this->push_back(*frame);
    return frame;
  }

  static std::byte* room_of(T& frame) { return frame.storage->bytes().data() + sizeof(T); }

  static void erase(T& frame) {
    const BlockPtr storage(frame.storage);
    frame.~T();
  }

  void clear() {
    while (T* const frame = this->front()) {
      erase(*frame);
    }
  }
};

}  // namespace railyard
