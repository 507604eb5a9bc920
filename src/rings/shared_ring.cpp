#include "rings/shared_ring.hpp"

#include <algorithm>

namespace railyard {
namespace {

// Small slots go round this much of the ring while the reader keeps up, and so stay in cache.
// Longer ones are quicker in lines that have left the reader's.
constexpr std::size_t hot_size = 256 * kib;
constexpr std::size_t small_slot_size = 2 * kib;
// Past `hot_size`, how far the writer goes before it looks again for a chance to wrap.
constexpr std::size_t look_interval = 32 * kib;

}  // namespace

bool RingWriter::make_room(std::size_t slot_size) {
  if (!learn_read_position()) {
    return false;
  }
  if (should_wrap(slot_size)) {
    publish(SharedRing::wrap_marker);
    lap_ += SharedRing::capacity;
    offset_ = 0;
  }
  const std::size_t free_end =
      std::min(read_position_ + SharedRing::capacity - lap_, SharedRing::frames_end);
  limit_ = std::min(free_end, std::max(hot_size, offset_ + slot_size + look_interval));
  if (offset_ + slot_size > limit_) {
    stalled_at_ = read_position_;
    return false;
  }
  return true;
}

bool RingWriter::learn_read_position() {
  const std::uint64_t position = ring_->read_position.load(std::memory_order_acquire);
  if (position < read_position_ || position > lap_ + offset_ || position % cache_line != 0) {
    corrupt_ = true;
    return false;
  }
  read_position_ = position;
  return true;
}

bool RingWriter::should_wrap(std::size_t slot_size) const {
  if (read_position_ < lap_) {
    return false;  // the reader has yet to pass the last marker
  }
  const std::size_t free_at_start = read_position_ - lap_;
  const std::size_t end = offset_ + slot_size;
  if (end > SharedRing::frames_end) {
    return free_at_start >= slot_size;
  }
  return end > hot_size && slot_size <= small_slot_size && free_at_start >= hot_size / 2;
}

Bytes RingReader::wrap(std::uint64_t size) {
  if (size != SharedRing::wrap_marker || offset_ == 0) {
    corrupt_ = true;
    return {};
  }
  lap_ += SharedRing::capacity;
  offset_ = 0;
  ++stamp_;
  return next();
}

void RingReader::audit() {
  // The writer stores a stamp in its slot before it stores it here.
  if (ring_->last_stamp.load(std::memory_order_acquire) >= stamp_ && !ready()) {
    corrupt_ = true;
  }
}

}  // namespace railyard
