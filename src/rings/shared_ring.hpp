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
  static constexpr std::size_t slot_alignment = 8;
  /// Processors fetch lines in pairs.
  static constexpr std::size_t spacing = 2 * cache_line;

  /// The header in front of each frame.
  struct Slot {
    /// The ring's salt plus the slot's position. Neither an old slot nor an old payload matches it,
    /// so nobody has to clear them.
    std::atomic<std::uint64_t> stamp;
    /// The frame's size in the low half, and flags in the high half.
    std::atomic<std::uint64_t> size;
  };

  /// A flag: the next slot starts on a cache line.
  static constexpr std::uint64_t padded = std::uint64_t{1} << 32U;
  /// A flag: the writer wants to know how long this frame takes to reach the reader's cache.
  static constexpr std::uint64_t timed = std::uint64_t{1} << 33U;
  /// The size of a slot that sends the reader back to the start.
  static constexpr std::uint64_t wrap_marker = UINT64_MAX;
  /// Added to the stamp of a slot that is still being filled. Its size then says how far.
  static constexpr std::uint64_t filling = 1;

  static std::uintptr_t address_of(const std::byte* place) {
    return reinterpret_cast<std::uintptr_t>(place);
  }
  /// The room that a frame takes if it is not padded.
  static constexpr std::size_t slot_size(std::size_t frame_size) {
    return round_up(sizeof(Slot) + frame_size, slot_alignment);
  }
  /// The place of the frame that follows this one, if its slot starts at a multiple of `alignment`.
  static std::byte* frame_after(const std::byte* frame, std::size_t size, std::size_t alignment) {
    return reinterpret_cast<std::byte*>(round_up(address_of(frame) + size, alignment) +
                                        sizeof(Slot));
  }
  static Slot& slot_of(std::byte* frame) { return *(reinterpret_cast<Slot*>(frame) - 1); }
  std::byte* first_frame() { return slots.data() + sizeof(Slot); }

  // The writer's line. The reader comes here only to park, and after a timed frame.
  alignas(spacing) std::atomic<std::uint64_t> last_stamp;
  std::atomic<std::uint64_t> reader_parked;  ///< the stamp that the reader waits for, or 0
  std::atomic<std::uint64_t> fetch_cost;     ///< of the last timed frame, or 0 until it is known

  // The reader's line. The writer comes here only when short of room.
  alignas(spacing) std::atomic<std::uint64_t> read_position;
  std::atomic<std::uint64_t> writer_parked;

  alignas(spacing) std::array<std::byte, capacity> slots;
};

static_assert(sizeof(SharedRing::Slot) == 16);
static_assert(sizeof(SharedRing) == 2 * SharedRing::spacing + SharedRing::capacity);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);
// Wherever an empty ring stands, the longest frame fits either behind or before that place.
static_assert(2 * (SharedRing::slot_size(SharedRing::max_frame_size) + cache_line) <=
              SharedRing::frames_end);

/// One end's count of laps. It gives a frame's position and stamp from its address, so that neither
/// has to be stored for each frame.
class RingLap {
 public:
  RingLap(SharedRing& ring, std::uint64_t salt)
      // The top bit keeps stamps away from zero, which fresh memory holds.
      : first_stamp_((salt >> 2U) | (std::uint64_t{1} << 63U)),
        stamp_bias_(first_stamp_ - SharedRing::address_of(ring.first_frame())) {}

  [[nodiscard]] std::uint64_t stamp_of(const std::byte* frame) const {
    return stamp_bias_ + SharedRing::address_of(frame);
  }
  /// Laps times the capacity, plus the offset of the frame's slot.
  [[nodiscard]] std::uint64_t position_of(const std::byte* frame) const {
    return stamp_of(frame) - first_stamp_;
  }
  void wrap() { stamp_bias_ += SharedRing::capacity; }

 private:
  std::uint64_t first_stamp_;
  std::uint64_t stamp_bias_;
};

// Either end may stop polling: `park`, then `sleeper_barrier`, then look again. The other end, once
// it has published, runs `waker_barrier` and asks `take_sleeper` whether it must wake it.

/// The writing end, for one thread. The caller keeps the place of the next frame, and passes it to
/// each call as `frame`, so that a send updates only one copy of it.
class RingWriter {
 public:
  RingWriter(SharedRing& ring, std::uint64_t salt) : ring_(&ring), lap_(ring, salt) {}

  /// Looks for room for a frame of 1 to `max_frame_size` bytes. The result starts at the next
  /// frame's place, which may have moved, and is empty if the ring is full or corrupt. Any number
  /// of frames may follow each other, as long as each ends within it.
  MutableBytes make_room(std::byte* frame, std::size_t size);

  /// Publishes the `size` bytes at `frame`, and returns the next frame's place.
  std::byte* commit(std::byte* frame, std::size_t size) {
    std::byte* next = SharedRing::frame_after(frame, size, SharedRing::slot_alignment);
    const std::uint64_t flags = flags_;
    if (flags != 0) {
      next = SharedRing::frame_after(frame, size, cache_line);
      flags_ = 0;
      lone_size_ = size;
    }
    publish(frame, size | flags);
    // As many lines as this frame took are asked for ahead, since each would be a miss. A long
    // frame is left to the processor's own prefetcher.
    if (size <= max_prefetched_size) [[likely]] {
      std::uintptr_t line = SharedRing::address_of(frame);
      do {
        prefetch_for_write(reinterpret_cast<std::byte*>(line + prefetch_distance));
        line += cache_line;
      } while (line < SharedRing::address_of(next));
      // A reader that is close behind will have taken that line back by the time that it is needed.
      prefetch_for_write(
          reinterpret_cast<std::byte*>(SharedRing::address_of(next) + second_prefetch_distance));
    }
    return next;
  }

  /// Frames that follow each other closely share cache lines, which is best for their rate. A frame
  /// on its own is quickest from the start of a line, so the first frame after this call is padded.
  /// Returns whether there has been a frame since the last call.
  bool end_burst() {
    const bool sent = flags_ == 0;
    flags_ |= SharedRing::padded;
    if (sent) {
      const bool worth_it = lone_size_ > 2 * cache_line && lone_size_ < max_prepared_size;
      prepares_left_ = worth_it ? prepares_per_frame : 0;
    }
    return sent;
  }
  /// Whether the next frame is the first since `end_burst`, and is not timed.
  [[nodiscard]] bool starts_burst() const { return flags_ == SharedRing::padded; }

  /// For a poll with nothing to do. It takes a few lines of the room from the reader's cache, so
  /// that another frame like the last lone one need not wait for them.
  void prepare(const std::byte* frame, const std::byte* room_end) {
    if (prepares_left_ != 0) [[unlikely]] {
      prepare_lines(frame, room_end);
    }
  }

  /// Lets a waiting reader start to fetch the first `size` bytes of an uncommitted frame.
  void announce(std::byte* frame, std::size_t size) const {
    SharedRing::Slot& slot = SharedRing::slot_of(frame);
    slot.size.store(size, std::memory_order_relaxed);
    slot.stamp.store(lap_.stamp_of(frame) + SharedRing::filling, std::memory_order_relaxed);
  }

  /// Has the reader time the next frame. Its answer appears in `fetch_cost`.
  void time_next_frame() {
    ring_->fetch_cost.store(0, std::memory_order_relaxed);
    flags_ = SharedRing::padded | SharedRing::timed;
  }
  [[nodiscard]] std::uint64_t fetch_cost() const {
    return ring_->fetch_cost.load(std::memory_order_relaxed);
  }

  /// Whether `make_room` has failed, and `resume` has not been called since.
  [[nodiscard]] bool stalled() const { return stalled_at_.has_value(); }
  /// Whether the reader has freed room since that failure.
  [[nodiscard]] bool can_resume() const {
    return stalled() && ring_->read_position.load(std::memory_order_relaxed) != *stalled_at_;
  }
  void resume() { stalled_at_.reset(); }
  [[nodiscard]] bool corrupt() const { return corrupt_; }

  void park() { ring_->writer_parked.store(stalled() ? 1 : 0, std::memory_order_relaxed); }
  void unpark() { ring_->writer_parked.store(0, std::memory_order_relaxed); }
  [[nodiscard]] bool reader_parked() const {
    return ring_->reader_parked.load(std::memory_order_relaxed) != 0;
  }
  /// True once for each time that the reader parked and has something to read.
  bool take_sleeper(const std::byte* frame) {
    const std::uint64_t awaited = ring_->reader_parked.load(std::memory_order_relaxed);
    return awaited != 0 && awaited != lap_.stamp_of(frame) && ring_->reader_parked.exchange(0) != 0;
  }

 private:
  /// Far enough ahead not to take away the line that the reader polls.
  static constexpr std::size_t prefetch_distance = 12 * cache_line;
  static constexpr std::size_t max_prefetched_size = 2 * kib;
  static constexpr std::size_t second_prefetch_distance = 2 * cache_line;
  /// The reader's own prefetcher takes prepared lines back when it reads the frame before them, so
  /// idle polls go over them again and again for a few microseconds.
  static constexpr unsigned prepares_per_frame = 256;
  static constexpr std::size_t max_prepared_size = 9 * kib;

  void publish(std::byte* frame, std::uint64_t size) {
    SharedRing::Slot& slot = SharedRing::slot_of(frame);
    SharedRing& ring = *ring_;
    const std::uint64_t stamp = lap_.stamp_of(frame);
    slot.size.store(size, std::memory_order_relaxed);
    slot.stamp.store(stamp, std::memory_order_release);       // to RingReader::ready
    ring.last_stamp.store(stamp, std::memory_order_release);  // to RingReader::audit
  }

  void prepare_lines(const std::byte* frame, const std::byte* room_end);
  bool learn_read_position(const std::byte* frame);
  [[nodiscard]] std::uint64_t lap_start() const { return lap_.position_of(ring_->first_frame()); }
  [[nodiscard]] std::size_t free_end() const;

  SharedRing* ring_;
  RingLap lap_;
  std::uint64_t flags_ = SharedRing::padded;  ///< for the next frame
  std::size_t lone_size_ = 0;                 ///< of the last frame that was padded
  std::uint64_t read_position_ = 0;
  std::optional<std::uint64_t> stalled_at_;  ///< the read position when `make_room` failed
  unsigned prepares_left_ = 0;
  bool corrupt_ = false;
};

/// The reading end, for one thread.
class RingReader {
 public:
  RingReader(SharedRing& ring, std::uint64_t salt)
      : ring_(&ring),
        lap_(ring, salt),
        frame_(ring.first_frame()),
        last_frame_(frame_ + SharedRing::frames_end) {}

  /// Whether a slot waits. It may be only a wrap marker.
  [[nodiscard]] bool ready() const { return stamp_difference(frame_) == 0; }

  /// The next frame, in place and valid until `release`. Empty if there is none, or it is corrupt.
  Bytes next() {
    std::byte* const frame = frame_;
    if (stamp_difference(frame) != 0) {
      return {};
    }
    const std::uint64_t word = SharedRing::slot_of(frame).size.load(std::memory_order_relaxed);
    if (fits(frame, word)) [[likely]] {
      // Inside a burst, more frames have probably been written already.
      __builtin_prefetch(
          reinterpret_cast<std::byte*>(SharedRing::address_of(frame) + prefetch_distance));
      return take(frame, word, SharedRing::slot_alignment);
    }
    if (const std::size_t size = word ^ SharedRing::padded; fits(frame, size)) [[likely]] {
      return take(frame, size, cache_line);
    }
    return next_unusual(word);
  }

  /// Whether the last frame followed another closely, so that more are likely.
  [[nodiscard]] bool in_burst() const { return frame_ != after_padding_; }

  /// Whether the writer has announced a part of the next frame.
  [[nodiscard]] bool filling() const { return stamp_difference(frame_) == SharedRing::filling; }
  /// Brings more of that part into this core's cache, while the writer copies the rest.
  void fetch_announced();

  /// Gives back the room of everything read so far.
  void release() {
    // To RingWriter::learn_read_position.
    ring_->read_position.store(lap_.position_of(frame_), std::memory_order_release);
  }

  /// Finds a damaged stamp, which would otherwise look like an empty ring for ever.
  void audit();
  [[nodiscard]] bool corrupt() const { return corrupt_; }

  void park() { ring_->reader_parked.store(lap_.stamp_of(frame_), std::memory_order_relaxed); }
  void unpark() { ring_->reader_parked.store(0, std::memory_order_relaxed); }
  /// True once for each time that the writer parked while stalled.
  bool take_sleeper() {
    return ring_->writer_parked.load(std::memory_order_relaxed) != 0 &&
           ring_->writer_parked.exchange(0) != 0;
  }

 private:
  static constexpr std::size_t prefetch_distance = 5 * cache_line;

  [[nodiscard]] std::uint64_t stamp_difference(std::byte* frame) const {
    const std::uint64_t expected = lap_.stamp_of(frame);
    return SharedRing::slot_of(frame).stamp.load(std::memory_order_acquire) - expected;
  }
  [[nodiscard]] bool fits(std::byte* frame, std::size_t size) const {
    return size - 1 < SharedRing::max_frame_size &&
           SharedRing::frame_after(frame, size, SharedRing::slot_alignment) <= last_frame_;
  }

  Bytes take(std::byte* frame, std::size_t size, std::size_t alignment) {
    frame_ = SharedRing::frame_after(frame, size, alignment);
    if (alignment == cache_line) {
      after_padding_ = frame_;
    }
    // The miss on the next slot overlaps the handling of this one.
    __builtin_prefetch(&SharedRing::slot_of(frame_));
    return {frame, size};
  }

  Bytes next_unusual(std::uint64_t word);

  SharedRing* ring_;
  RingLap lap_;
  std::byte* frame_;                    ///< the place of the next frame
  std::byte* last_frame_;               ///< the furthest such place, where only a wrap marker fits
  std::byte* after_padding_ = nullptr;  ///< the place that followed the last padded frame
  std::uint64_t fetched_ = 0;           ///< the position that `fetch_announced` has reached
  bool corrupt_ = false;
};

/// Timed copies and fetches cover no more than this, so that timing a long frame costs little.
inline constexpr std::size_t max_timed_size = 64 * kib;

/// A time in proportion to a size: nanoseconds for each MiB, and never 0.
constexpr std::uint64_t cost_of(Duration time, std::size_t size) {
  return 1 + static_cast<std::uint64_t>(time.count()) * mib / size;
}

}  // namespace railyard
