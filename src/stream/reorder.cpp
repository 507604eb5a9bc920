#include "stream/reorder.hpp"

#include <algorithm>

namespace railyard {

EarlyFrames::Frame* EarlyFrames::at_or_before(std::uint32_t number) const {
  // The search starts from the back, where most new frames belong.
  Frame* frame = frames_.back();
  while (frame != nullptr && wire::before(number, frame->arrival.number)) {
    frame = frames_.previous(*frame);
  }
  return frame;
}

bool EarlyFrames::has(std::uint32_t number) const {
  if (empty() || wire::before(number, frames_.front()->arrival.number)) {
    return false;
  }
  return at_or_before(number)->arrival.number == number;
}

bool EarlyFrames::add(BlockPool& pool, const Arrival& arrival) {
  Frame* const before = at_or_before(arrival.number);
  Frame* const frame = frames_.add(pool, arrival.body);
  if (frame == nullptr) {
    return false;
  }
  frames_.insert_after(before, *frame);
  frame->arrival =
      wire::is_data(arrival.kind) ? static_cast<const DataFrame&>(arrival) : DataFrame{arrival};
  frame->arrival.body = frame->bytes;
  return true;
}

std::size_t EarlyFrames::bitmap_size(std::uint32_t expected) const {
  return empty() ? 0 : (frames_.back()->arrival.number - expected) / 8 + 1;
}

void EarlyFrames::write_bitmap(std::uint32_t expected, std::byte* to) const {
  std::fill_n(to, bitmap_size(expected), std::byte{0});
  for (const Frame& frame : frames_) {
    const std::uint32_t bit = frame.arrival.number - expected;
    to[bit / 8] |= std::byte{1} << (bit % 8);
  }
}

Fragments::Frame* Fragments::add(BlockPool& pool, std::uint32_t number,
                                 const wire::Fragment& fragment, Bytes piece,
                                 std::size_t most_bytes) {
  const std::size_t offset = std::size_t{fragment.index} * wire::fragment_size;
  if (fragment.size > wire::max_fragments * wire::fragment_size || offset >= fragment.size ||
      piece.size() != std::min(wire::fragment_size, fragment.size - offset)) {
    return nullptr;
  }
  std::size_t held = 0;
  Frame* frame = frames_.front();
  for (; frame != nullptr && frame->number != number; frame = frames_.next(*frame)) {
    held += frame->bytes.size();
  }
  if (frame == nullptr && held + fragment.size <= most_bytes) {
    frame = frames_.add_blank(pool, fragment.size);
  }
  if (frame == nullptr || frame->bytes.size() != fragment.size) {
    return nullptr;
  }
  frame->number = number;
  frame->have[fragment.index] = true;
  copy_bytes(FrameList<Frame>::room_of(*frame) + offset, piece);
  return frame;
}

void Fragments::erase(std::uint32_t number) {
  for (Frame& frame : frames_) {
    if (frame.number == number) {
      FrameList<Frame>::erase(frame);
      return;
    }
  }
}

}  // namespace railyard
