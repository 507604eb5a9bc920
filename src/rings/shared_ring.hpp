#pragma once

// A ring of frames between two processes, with one writer and one reader. docs/shm.md explains it.

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include <railyard/types.hpp>

#include "base/cpu.hpp"
#include "base/units.hpp"

namespace railyard {

/// What both ends map. It starts as zeros, and neither end trusts what it reads here.
struct SharedRing {
  static constexpr std::size_t capacity = 4 * mib;
  static constexpr std::size_t max_frame_size = mib + 64;
  /// Frames end here, so that a wrap marker always fits behind them.
  static constexpr std::size_t frames_end = capacity - cache_line;
  /// The size of a slot that sends the reader back to the start.
  static constexpr std::uint64_t wrap_marker = UINT64_MAX;
  /// Processors fetch lines in pairs.
  static constexpr std::size_t spacing = 2 * cache_line;

  /// A frame follows its header. Slots start on cache lines.
  struct Slot {
    /// The ring's salt plus the slot's ordinal. Neither an old slot nor an old payload matches it,
    /// so nobody has to clear them.
    std::atomic<std::uint64_t> stamp;
    std::atomic<std::uint64_t> size;
  };

  static constexpr std::size_t slot_size(std::size_t frame_size) {
    return round_up(sizeof(Slot) + frame_size, cache_line);
  }
  /// Keeps stamps away from zero, which fresh memory holds.
  static constexpr std::uint64_t first_stamp(std::uint64_t salt) {
    return (salt >> 2U) | (std::uint64_t{1} << 63U);
  }
  Slot& slot_at(std::size_t offset) { return *reinterpret_cast<Slot*>(slots.data() + offset); }

  // The writer's line. The reader comes here only to park.
  alignas(spacing) std::atomic<std::uint64_t> last_stamp;
  std::atomic<std::uint64_t> reader_parked;  ///< the stamp that it waits for, or 0

  // The reader's line. The writer comes here only when short of room.
  alignas(spacing) std::atomic<std::uint64_t> read_position;  ///< laps * capacity + offset
  std::atomic<std::uint64_t> writer_parked;

  alignas(spacing) std::array<std::byte, capacity> slots;
};

static_assert(sizeof(SharedRing::Slot) == 16);
static_assert(sizeof(SharedRing) == 2 * SharedRing::spacing + SharedRing::capacity);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);
// Wherever an empty ring stands, the longest frame fits either behind or before that place.
static_assert(2 * SharedRing::slot_size(SharedRing::max_frame_size) <= SharedRing::frames_end);

// Either end may stop polling: `park`, then `sleeper_barrier`, then look again. The other end, once
// it has published, runs `waker_barrier` and asks `take_sleeper` whether it must wake it.

/// The writing end, for one thread.
class RingWriter {
 public:
  RingWriter(SharedRing& ring, std::uint64_t salt)
      : ring_(&ring), stamp_(SharedRing::first_stamp(salt)) {}

  /// Room for a frame of 1 to `max_frame_size` bytes; null if the ring is full or corrupt.
  std::byte* claim(std::size_t size) {
    const std::size_t slot_size = SharedRing::slot_size(size);
    if (offset_ + slot_size > limit_ && !make_room(slot_size)) [[unlikely]] {
      return nullptr;
    }
    // The reader polls this line. Taking it back starts now, while the frame is put together.
    prefetch_for_write(ring_->slots.data() + offset_);
    return ring_->slots.data() + offset_ + sizeof(SharedRing::Slot);
  }

  /// Publishes the first `size` bytes of the last claim.
  void commit(std::size_t size) {
    publish(size);
    offset_ += SharedRing::slot_size(size);
    if (offset_ + prefetch_distance < limit_) {
      prefetch_for_write(ring_->slots.data() + offset_ + prefetch_distance);
    }
  }

  /// Whether a claim has failed, and `resume` has not yet succeeded.
  [[nodiscard]] bool stalled() const { return stalled_at_.has_value(); }
  /// Whether the reader has freed room since that claim.
  [[nodiscard]] bool can_resume() const {
    return stalled() && ring_->read_position.load(std::memory_order_relaxed) != *stalled_at_;
  }
  void resume() { stalled_at_.reset(); }
  [[nodiscard]] bool corrupt() const { return corrupt_; }

  void park() { ring_->writer_parked.store(stalled() ? 1 : 0, std::memory_order_relaxed); }
  void unpark() { ring_->writer_parked.store(0, std::memory_order_relaxed); }
  /// True once for each time that the reader parked and has something to read.
  bool take_sleeper() {
    const std::uint64_t awaited = ring_->reader_parked.load(std::memory_order_relaxed);
    if (awaited == 0 || awaited == stamp_) [[likely]] {
      return false;
    }
    return ring_->reader_parked.exchange(0) != 0;
  }

 private:
  /// Far enough ahead not to take away the line that the reader polls.
  static constexpr std::size_t prefetch_distance = 12 * cache_line;

  void publish(std::uint64_t size) {
    SharedRing::Slot& slot = ring_->slot_at(offset_);
    slot.size.store(size, std::memory_order_relaxed);
    slot.stamp.store(stamp_, std::memory_order_release);           // to RingReader::ready
    ring_->last_stamp.store(stamp_++, std::memory_order_release);  // to RingReader::audit
  }

  bool make_room(std::size_t slot_size);
  bool learn_read_position();
  [[nodiscard]] bool should_wrap(std::size_t slot_size) const;

  SharedRing* ring_;
  std::uint64_t stamp_;
  std::size_t offset_ = 0;
  std::size_t limit_ = 0;  ///< slots can end here without another look at the reader
  std::uint64_t lap_ = 0;  ///< the position of offset 0
  std::uint64_t read_position_ = 0;
  std::optional<std::uint64_t> stalled_at_;  ///< the read position when a claim failed
  bool corrupt_ = false;
};

/// The reading end, for one thread.
class RingReader {
 public:
  RingReader(SharedRing& ring, std::uint64_t salt)
      : ring_(&ring), stamp_(SharedRing::first_stamp(salt)) {}

  /// Whether a slot waits. It may be only a wrap marker.
  [[nodiscard]] bool ready() const {
    return ring_->slot_at(offset_).stamp.load(std::memory_order_acquire) == stamp_;
  }

  /// The next frame, in place and valid until `release`. Empty if there is none, or it is corrupt.
  Bytes next() {
    if (!ready()) {
      return {};
    }
    const std::uint64_t size = ring_->slot_at(offset_).size.load(std::memory_order_relaxed);
    const std::size_t end = offset_ + SharedRing::slot_size(size);
    if (size - 1 >= SharedRing::max_frame_size || end > SharedRing::frames_end) [[unlikely]] {
      return wrap(size);
    }
    const Bytes frame(ring_->slots.data() + offset_ + sizeof(SharedRing::Slot), size);
    offset_ = end;
    ++stamp_;
    // The miss on the next slot overlaps the handling of this one.
    __builtin_prefetch(ring_->slots.data() + end);
    return frame;
  }

  /// Gives back the room of everything read so far.
  void release() {
    // To RingWriter::learn_read_position.
    ring_->read_position.store(lap_ + offset_, std::memory_order_release);
  }

  /// Finds a damaged stamp, which would otherwise look like an empty ring for ever.
  void audit();
  [[nodiscard]] bool corrupt() const { return corrupt_; }

  void park() { ring_->reader_parked.store(stamp_, std::memory_order_relaxed); }
  void unpark() { ring_->reader_parked.store(0, std::memory_order_relaxed); }
  /// True once for each time that the writer parked while stalled.
  bool take_sleeper() {
    return ring_->writer_parked.load(std::memory_order_relaxed) != 0 &&
           ring_->writer_parked.exchange(0) != 0;
  }

 private:
  Bytes wrap(std::uint64_t size);

  SharedRing* ring_;
  std::uint64_t stamp_;
  std::size_t offset_ = 0;
  std::uint64_t lap_ = 0;
  bool corrupt_ = false;
};

}  // namespace railyard
