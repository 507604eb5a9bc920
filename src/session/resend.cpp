// The link's replay of frames that a lane has lost, or is suspected of losing.

#include "session/link.hpp"

namespace railyard {

bool Link::resend() {
  std::size_t moved = 0;
  for (Replay::Frame* frame = replay_.next_due(nullptr); frame != nullptr;
       frame = replay_.next_due(frame)) {
    if (moved >= turn_size) {
      return true;
    }
    // A frame that is half sent stays on its lane, so that it gets to its end.
    Path* path = cut_.number == frame->number ? paths_.find(cut_.lane) : nullptr;
    path = path != nullptr && path->usable() ? path : paths_.for_frame(frame->size());
    if (path == nullptr || path->is_congested() || !resend(*frame, *path)) {
      break;
    }
    cut_ = {};
    moved += frame->size();
    replay_.on_resent(*frame, *path);
    path->counters.replayed_frames.add();
  }
  return false;
}

bool Link::resend(Replay::Frame& frame, Path& path) {
  frame.flags |= path.congestion ? wire::flag::ack_now : std::uint8_t{0};
  const Bytes data = frame.source.bytes;
  const KeyTable::Reader keys(*host_.memory().keys, host_.index());
  const bool revoked =
      frame.kind == wire::Kind::get_data
          ? keys.find(frame.source.key) == nullptr
          : frame.source.op != nullptr && frame.source.op->lost_memory(host_.memory());
  if (frame.disowned || revoked) {
    const std::uint64_t size = data.size();
    return resend_whole(frame, path, bytes_of(size), wire::flag::tombstone);
  }
  return frame.size() <= path.longest_body() || goes_as_tail(path, data.size())
             ? resend_whole(frame, path, data, 0)
             : resend_in_fragments(frame, path);
}

bool Link::resend_whole(const Replay::Frame& frame, Path& path, Bytes data, std::uint8_t flags) {
  const bool as_tail = goes_as_tail(path, data.size());
  if (claim(path, frame.bytes.size() + (as_tail ? 0 : data.size())) == nullptr) {
    return false;
  }
  write_header(frame.number, frame.kind, frame.flags | flags);
  send_claimed(frame.bytes, data, as_tail);
  return true;
}

bool Link::resend_in_fragments(const Replay::Frame& frame, Path& path) {
  if (cut_.number != frame.number || cut_.lane != path.id) {
    cut_ = {frame.number, path.id, 0};
  }
  const auto part_of = [](Bytes bytes, std::size_t offset, std::size_t most) {
    bytes = bytes.subspan(std::min(offset, bytes.size()));
    return bytes.first(std::min(most, bytes.size()));
  };
  for (; cut_.next_index * wire::fragment_size < frame.size(); ++cut_.next_index) {
    const std::size_t offset = cut_.next_index * wire::fragment_size;
    const Bytes head = part_of(frame.bytes, offset, wire::fragment_size);
    const Bytes data = part_of(frame.source.bytes, offset - std::min(offset, frame.bytes.size()),
                               wire::fragment_size - head.size());
    const std::size_t size = sizeof(wire::Fragment) + head.size() + data.size();
    std::byte* const body = path.is_congested() ? nullptr : claim(path, size);
    if (body == nullptr) {
      return false;
    }
    if (path.congestion) {
      path.congestion->on_fragment(size);
      path.gauge.take_serial();  // The probe that follows it must differ from those before.
    }
    store(body,
          wire::Fragment{static_cast<std::uint32_t>(frame.size()), cut_.next_index, frame.kind, 0});
    copy_bytes(body + sizeof(wire::Fragment), head);
    copy_bytes(body + sizeof(wire::Fragment) + head.size(), data);
    path.counters.tx_bytes.add(sizeof(wire::Header) + size);
    write_header(frame.number, wire::Kind::fragment, frame.flags);
    send_claimed(size);
  }
  return true;
}

}  // namespace railyard
