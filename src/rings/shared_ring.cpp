#include "rings/shared_ring.hpp"

#include <algorithm>

namespace railyard {
namespace {

// While the reader keeps up, the writer wraps after this many slots of the size that it is sending,
// so that a lane of small messages touches little memory. Longer slots are much quicker in lines
// that have had time to leave the reader's cache.
constexpr std::size_t slots_per_lap = 1024;
constexpr std::size_t shortest_lap = 256 * kib;
// Past `shortest_lap`, how far the writer goes before it looks again for a chance to wrap.
constexpr std::size_t look_interval = 32 * kib;
// Keeps a poll short.
constexpr std::size_t max_fetch_size = 32 * kib;

/// Loads each line, since the processor may drop a prefetch.
void fetch(Bytes bytes) {
  for (std::size_t offset = 0; offset < bytes.size(); offset += cache_line) {
    static_cast<void>(std::byte{*static_cast<const volatile std::byte*>(&bytes[offset])});
  }
}

}  // namespace

MutableBytes RingWriter::make_room(std::byte* frame, std::size_t size) {
  const std::size_t slot_size = SharedRing::slot_size(size);
  auto offset = static_cast<std::size_t>(frame - ring_->first_frame());
  const std::size_t lap_size = std::max(shortest_lap, slots_per_lap * slot_size);
  const bool wants_to_wrap = offset + slot_size > lap_size;
  // A look at the reader's line is a cache miss, so it is made only if it can change the answer.
  if (wants_to_wrap || offset + slot_size > free_end()) {
    if (!learn_read_position(frame)) {
      return {frame, 0};
    }
    // Nothing is free at the start until the reader has passed the last marker.
    const std::size_t free_at_start = std::max(read_position_, lap_start()) - lap_start();
    if (offset + slot_size > SharedRing::frames_end
            ? free_at_start >= round_up(slot_size, cache_line)
            : wants_to_wrap && free_at_start >= lap_size / 2) {
      publish(frame, SharedRing::wrap_marker);
      lap_.wrap();
      frame = ring_->first_frame();
      offset = 0;
    }
  }
  const std::size_t next_look = offset + slot_size <= shortest_lap
                                    ? shortest_lap
                                    : round_up(offset + slot_size + look_interval, cache_line);
  const std::size_t end = std::min(free_end(), next_look);
  if (offset + slot_size > end) {
    stalled_at_ = read_position_;
    return {frame, 0};
  }
  return {frame, end - offset - sizeof(SharedRing::Slot)};
}

void RingWriter::prepare_lines(const std::byte* frame, const std::byte* room_end) {
  constexpr std::size_t step = 8 * cache_line;
  const std::size_t start =
      (prepares_per_frame - prepares_left_--) * step % round_up(lone_size_, step);
  const std::size_t end = std::min(start + step, lone_size_) + cache_line;
  if (room_end - frame >= static_cast<std::ptrdiff_t>(end)) {
    // The first line is left alone, since the reader polls it.
    for (std::size_t offset = start + cache_line; offset < end; offset += cache_line) {
      prefetch_for_write(frame + offset);
    }
  }
}

bool RingWriter::learn_read_position(const std::byte* frame) {
  const std::uint64_t position = ring_->read_position.load(std::memory_order_acquire);
  if (position < read_position_ || position > lap_.position_of(frame) ||
      position % SharedRing::slot_alignment != 0) {
    corrupt_ = true;
    return false;
  }
  read_position_ = position;
  return true;
}

/// The offset at which free room ends. It is that of a line, so a frame that fits has room for its
/// padding too.
std::size_t RingWriter::free_end() const {
  const std::uint64_t free_lines_end = read_position_ - read_position_ % cache_line;
  return std::min(free_lines_end + SharedRing::capacity - lap_start(), SharedRing::frames_end);
}

Bytes RingReader::next_unusual(std::uint64_t word) {
  if (word == SharedRing::wrap_marker && frame_ != ring_->first_frame()) {
    lap_.wrap();
    frame_ = ring_->first_frame();
    return next();
  }
  const std::size_t size = word ^ (SharedRing::padded | SharedRing::timed);
  if (!fits(frame_, size)) {
    corrupt_ = true;
    return {};
  }
  const Bytes sample(frame_, std::min(size, max_timed_size));
  const Clock::time_point start = Clock::now();
  fetch(sample);
  ring_->fetch_cost.store(cost_of(Clock::now() - start, sample.size()), std::memory_order_relaxed);
  return take(frame_, size, cache_line);
}

void RingReader::fetch_announced() {
  const std::size_t size = SharedRing::slot_of(frame_).size.load(std::memory_order_relaxed);
  const std::uint64_t start = lap_.position_of(frame_);
  const std::size_t done = std::max(fetched_, start) - start;
  if (fits(frame_, size) && size > done) {
    const std::size_t more = std::min(size - done, max_fetch_size);
    fetch({frame_ + done, more});
    fetched_ = start + done + more;
  }
}

void RingReader::audit() {
  // The writer stores a stamp in its slot before it stores it here.
  if (ring_->last_stamp.load(std::memory_order_acquire) >= lap_.stamp_of(frame_) && !ready()) {
    corrupt_ = true;
  }
}

}  // namespace railyard
