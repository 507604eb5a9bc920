#pragma once

#include "memory/blocks.hpp"
#include "stream/lane_state.hpp"

namespace railyard {

/// The base of an operation, whose buffer frames in the ring may point into.
struct SourceOwner {
  unsigned frames_in_ring = 0;
  unsigned replays = 0;  ///< of those frames
};

/// Bulk bytes, and what keeps them readable: an operation's buffer, or else a key's range.
struct Source {
  Bytes bytes{};
  SourceOwner* owner = nullptr;
  KeyName key{};
  DeviceLease staged{};    ///< holds `bytes`, if they are a copy of device memory
  bool withdrawn = false;  ///< the owner has ended
};

/// The frames that have been sent on lanes that can fail, one after another in one buffer, until
/// acknowledgements advance its tail past them. Bulk bytes are not copied: they are read again if
/// their source still stands. The buffer is borrowed from the worker, and doubles when it is full.
class TxRing : Immovable {
 public:
  /// The frame's body follows. For bulk data that is only its `wire::Data`, and then a `Source`.
  struct Entry {
    [[nodiscard]] std::byte* body() { return reinterpret_cast<std::byte*>(this + 1); }
    [[nodiscard]] Source* source() {
      return wire::is_data(kind) ? reinterpret_cast<Source*>(body() + size) : nullptr;
    }
    [[nodiscard]] Bytes bulk() { return source() != nullptr ? source()->bytes : Bytes(); }

    std::uint32_t size;  ///< of `body`
    wire::Kind kind;
    std::uint8_t flags;
    bool replayed;
    bool arrived;  ///< out of order, so the tail has yet to pass it
    std::uint32_t number;
    std::uint32_t serial;
    LaneState* lane;  ///< null once it has arrived, and while it is due to be sent again
  };

  static constexpr std::size_t length_of(wire::Kind kind, std::size_t size) {
    return sizeof(Entry) + round_up(size, 8) + (wire::is_data(kind) ? sizeof(Source) : 0);
  }

  TxRing() = default;
  ~TxRing() { clear(); }

  [[nodiscard]] bool empty() const { return head_ == tail_; }
  [[nodiscard]] bool has_due() const { return due_ != 0; }

  /// How many bytes of entries can be pushed without `reserve`. Only a push makes it less.
  [[nodiscard]] std::size_t room() const {
    return static_cast<std::size_t>((wrap_ != nullptr ? tail_ - 8 : end_) - head_);
  }
  /// Makes `room` at least `length`. False if the system is out of memory.
  [[nodiscard]] bool reserve(BlockPool& pool, std::size_t length) {
    return length <= room() || wrap_or_grow(pool, length);
  }
  /// Appends an entry. The caller fills in its body and any source, and puts it on a lane.
  Entry& push(std::uint32_t number, wire::Kind kind, std::size_t size, std::uint8_t flags) {
    auto* const entry = ::new (std::exchange(head_, head_ + length_of(kind, size))) Entry;
    entry->size = static_cast<std::uint32_t>(size);
    entry->kind = kind;
    entry->flags = flags;
    entry->replayed = entry->arrived = false;
    entry->number = number;
    return *entry;
  }
  static void put_on(LaneState& lane, Entry& entry);

  /// Releases the frames before `received`, all of which have arrived.
  void on_received(std::uint32_t received, Deadline now);
  /// Marks the bitmap's frames as arrived. Those that their lane has passed over fall due.
  void on_selective(std::uint32_t received, Bytes bitmap, Deadline now);
  /// Makes every frame that is on this lane due for replay.
  void write_off(const LaneState& lane);
  /// Makes sure that no replay reads the owner's buffer again.
  void withdraw(SourceOwner& owner);
  /// Forgets every frame, and gives the buffer back.
  void clear();

  /// The first entry that is due after `previous`, or the first of all.
  [[nodiscard]] Entry* next_due(const Entry* previous) const;
  void on_resent(Entry& entry, LaneState& lane);

 private:
  [[nodiscard]] std::byte* start() const { return block_->bytes().data(); }
  [[nodiscard]] Entry* at(std::byte* place) const {
    return place != head_ ? reinterpret_cast<Entry*>(place) : nullptr;
  }
  [[nodiscard]] Entry* next(const Entry& entry) const;
  bool wrap_or_grow(BlockPool& pool, std::size_t length);
  void on_arrived(Entry& entry, Deadline now);
  void make_due(Entry& entry);
  void pop();

  std::byte* head_ = nullptr;
  std::byte* tail_ = nullptr;
  /// Where the older entries end while the newer ones have begun again at the start; else null.
  std::byte* wrap_ = nullptr;
  std::byte* end_ = nullptr;
  std::size_t due_ = 0;
  BlockPtr block_;
};

}  // namespace railyard
