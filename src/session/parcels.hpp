#pragma once

#include "base/codec.hpp"
#include "base/list.hpp"
#include "memory/blocks.hpp"

namespace railyard {

/// The base of a note about a frame that must wait. It shares one block with the frame's copy.
struct Parcel : ListHook<> {
  Block* storage = nullptr;
  Bytes bytes{};
};

/// A list that owns its parcels.
template <class T>
class Parcels : public List<T> {
 public:
  Parcels() = default;
  ~Parcels() { clear(); }

  /// Null if the system is out of memory.
  T* add(BlockPool& pool, Bytes bytes) {
    T* const parcel = add_blank(pool, bytes.size());
    if (parcel != nullptr) {
      copy_bytes(room_of(*parcel), bytes);
    }
    return parcel;
  }
  /// The caller fills its `room_of`.
  T* add_blank(BlockPool& pool, std::size_t size) {
    BlockPtr block = pool.take(sizeof(T) + size);
    if (!block) {
      return nullptr;
    }
    std::byte* const memory = block->bytes().data();
    T* const parcel = ::new (memory) T;
    parcel->bytes = {memory + sizeof(T), size};
    parcel->storage = block.release();
    this->push_back(*parcel);
    return parcel;
  }

  static std::byte* room_of(T& parcel) { return parcel.storage->bytes().data() + sizeof(T); }

  static void erase(T& parcel) {
    const BlockPtr storage(parcel.storage);
    parcel.~T();
  }

  void clear() {
    while (T* const parcel = this->front()) {
      erase(*parcel);
    }
  }
};

}  // namespace railyard
