#include "session/replay.hpp"

namespace railyard {
namespace {

/// By how many a frame must have been overtaken to count as lost.
std::uint32_t reordering_on(const Path& path) {
  constexpr std::uint32_t unmeasured = 16;
  if (path.outlet->capabilities().ordered) {
    return 0;
  }
  return path.congestion ? path.congestion->reordering() : unmeasured;
}

bool has_bit(Bytes bitmap, std::uint32_t bit) {
  return bit / 8 < bitmap.size() && (bitmap[bit / 8] >> (bit % 8) & std::byte{1}) != std::byte{0};
}

std::size_t weight_of(const Replay::Frame& frame) { return sizeof(wire::Header) + frame.size(); }

void put_on(Path& path, Replay::Frame& frame) {
  frame.path = &path;
  frame.serial = path.gauge.on_sent(weight_of(frame));
  if (path.congestion) {
    path.congestion->on_sent(frame.serial, weight_of(frame),
                             (frame.flags & wire::flag::ack_now) != 0);
  }
}

}  // namespace

Replay::Frame* Replay::keep(BlockPool& pool, Path& path, Label label, std::size_t size,
                            const Source* source) {
  Frame* const frame = frames_.add_blank(pool, size);
  if (frame == nullptr) {
    return nullptr;
  }
  frame->number = label.number;
  frame->kind = label.kind;
  frame->flags = label.flags;
  if (source != nullptr) {
    frame->source = *source;
    if (source->op != nullptr) {
      ++source->op->frames_in_replay;
    }
  }
  put_on(path, *frame);
  return frame;
}

void Replay::on_received(std::uint32_t received, Deadline now) {
  for (Frame* frame = frames_.front(); frame != nullptr && wire::before(frame->number, received);
       frame = frames_.front()) {
    on_arrived(*frame, now);
  }
}

void Replay::on_selective(std::uint32_t received, Bytes bitmap, Deadline now) {
  for (Frame* next = frames_.front(); next != nullptr;) {
    Frame& frame = *std::exchange(next, frames_.next(*next));
    if (has_bit(bitmap, frame.number - received)) {
      on_arrived(frame, now);
    }
  }
  for (Frame* frame = frames_.front(); frame != nullptr; frame = frames_.next(*frame)) {
    if (frame->path != nullptr && !wire::before(frame->path->arrived_serial, frame->serial)) {
      make_due(*frame);
    }
  }
}

void Replay::on_arrived(Frame& frame, Deadline now) {
  if (Path* const path = frame.path) {
    path->gauge.on_arrived(frame.serial, weight_of(frame), now);
    if (path->congestion) {
      path->congestion->on_arrived(frame.serial, weight_of(frame), frame.replayed, now);
    }
    const pmd::Capabilities& lane = path->outlet->capabilities();
    const std::uint32_t passed = frame.serial - reordering_on(*path);
    // Of a frame that was sent twice, nobody knows which copy came. And on a lane that reorders
    // but loses nothing, what has been overtaken is still coming.
    const bool telling = !frame.replayed && (lane.ordered || !lane.lossless);
    if (telling && wire::before(path->arrived_serial, passed)) {
      path->arrived_serial = passed;
    }
  }
  erase(frame);
}

void Replay::make_due(Frame& frame) {
  Path& path = *std::exchange(frame.path, nullptr);
  path.gauge.on_written_off(frame.serial, weight_of(frame));
  if (path.congestion) {
    path.congestion->on_lost(frame.serial, weight_of(frame));
  }
  ++due_;
}

void Replay::erase(Frame& frame) {
  due_ -= frame.path == nullptr ? 1 : 0;
  if (frame.source.op != nullptr) {
    --frame.source.op->frames_in_replay;
  }
  Parcels<Frame>::erase(frame);
}

void Replay::write_off(const Path& path) {
  for (Frame* frame = frames_.front(); frame != nullptr; frame = frames_.next(*frame)) {
    if (frame->path == &path) {
      make_due(*frame);
    }
  }
}

void Replay::forget_source(Op& op) {
  for (Frame* frame = frames_.front(); op.frames_in_replay != 0; frame = frames_.next(*frame)) {
    if (frame->source.op == &op) {
      frame->source.op = nullptr;
      frame->disowned = true;
      --op.frames_in_replay;
    }
  }
}

void Replay::clear() {
  while (Frame* const frame = frames_.front()) {
    erase(*frame);
  }
}

Replay::Frame* Replay::next_due(const Frame* previous) const {
  if (!has_due()) {
    return nullptr;
  }
  Frame* frame = previous == nullptr ? frames_.front() : frames_.next(*previous);
  while (frame != nullptr && frame->path != nullptr) {
    frame = frames_.next(*frame);
  }
  return frame;
}

void Replay::on_resent(Frame& frame, Path& path) {
  frame.replayed = true;
  if (frame.kind == wire::Kind::put && frame.source.op != nullptr) {
    ++frame.source.op->transfer->frames;
  }
  put_on(path, frame);
  --due_;
}

}  // namespace railyard
