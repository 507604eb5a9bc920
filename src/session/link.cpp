#include "session/link.hpp"

#include <rte_hash_crc.h>

namespace railyard {
namespace {

// Below this, a copy into the lane costs less than a system call of its own.
constexpr std::size_t shortest_tail = 16 * kib;
// Short enough that the receiver copies one frame out while the sender copies the next in.
constexpr std::size_t longest_copied_data = 64 * kib;

}  // namespace

std::uint32_t checksum(Bytes bytes) {
  return ~rte_hash_crc(bytes.data(), static_cast<std::uint32_t>(bytes.size()), ~0U);
}

void Link::open(pmd::Lane& lane, Traffic& traffic, bool checksums) {
  lane_ = &lane;
  traffic_ = &traffic;
  trailer_size_ = checksums || !lane.capabilities().checked ? sizeof(wire::Trailer) : 0;
}

void Link::close() {
  lane_ = nullptr;
  sending_ = {};
  receiving_.reset(credit_pool_);
  next_number_ = after_last_message_ = peer_delivered_ = expected_ = delivered_ = told_delivered_ =
      0;
  ack_ = Ack::none;
  unflushed_ = stalled_ = false;
}

bool Link::send(wire::Kind kind, Bytes body, std::uint8_t flags) {
  std::byte* const room = begin(kind, body.size());
  if (room != nullptr) {
    copy_bytes(room, body);
    commit(kind, body.size(), flags);
  }
  return room != nullptr;
}

std::optional<std::size_t> Link::send_data(wire::Kind kind, const wire::Data& where, Bytes bytes,
                                           std::uint8_t flags_at_end) {
  if (spendable(kind) == 0) {
    return std::nullopt;
  }
  const pmd::Capabilities& lane = lane_->capabilities();
  const std::size_t head = overhead() + sizeof where;
  const std::size_t affordable = std::min(bytes.size(), spendable(kind) * wire::credit_size - head);
  // A checksum is taken over a copy, since the application may be changing a region meanwhile.
  const bool as_tail = lane.tail_size != 0 && !checksums() && affordable >= shortest_tail;
  const std::size_t size = std::min(
      affordable, as_tail ? lane.tail_size : std::min(lane.frame_size - head, longest_copied_data));
  const std::uint8_t flags = size == bytes.size() ? flags_at_end : 0;

  std::byte* const room = begin(kind, sizeof where + (as_tail ? 0 : size));
  if (room == nullptr) {
    return std::nullopt;
  }
  store(room, where);
  if (as_tail) {
    lane_->commit_with_tail(seal(kind, sizeof where, flags, size), bytes.first(size));
  } else {
    copy_bytes(room + sizeof where, bytes.first(size));
    commit(kind, sizeof where + size, flags);
  }
  return size;
}

std::size_t Link::longest_body() const {
  // Two must fit in the window, or sender and receiver would take turns.
  const std::size_t affordable = std::max((sending_.peak() - reserve_) / 2, 1U) * wire::credit_size;
  return std::min(lane_->capabilities().frame_size, affordable) - overhead();
}

void Link::give_back_credits() {
  const std::uint32_t surplus = sending_.surplus();
  if (surplus == 0) {
    return;
  }
  if (std::byte* const room = begin(wire::Kind::give_back, sizeof surplus)) {
    sending_.give_back(surplus);
    store(room, surplus);
    commit(wire::Kind::give_back, sizeof surplus);
  }
}

void Link::add_trailer(std::size_t total) {
  const Bytes covered(frame_, total - sizeof(wire::Trailer));
  store(frame_ + covered.size(), checksum(covered));
}

bool Link::verify(Bytes frame) {
  const Bytes covered = frame.first(frame.size() - sizeof(wire::Trailer));
  return checksum(covered) == load<wire::Trailer>(covered.data() + covered.size());
}

}  // namespace railyard
