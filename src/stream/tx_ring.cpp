#include "stream/tx_ring.hpp"

namespace railyard {
namespace {

using Entry = TxRing::Entry;

/// How many later frames must have overtaken a frame for it to count as lost.
std::uint32_t reordering_on(const LaneState& lane) {
  constexpr std::uint32_t unmeasured = 16;
  if (lane.outlet->capabilities().ordered) {
    return 0;
  }
  return lane.congestion ? lane.congestion->reordering() : unmeasured;
}

bool has_bit(Bytes bitmap, std::uint32_t bit) {
  return bit / 8 < bitmap.size() && (bitmap[bit / 8] >> (bit % 8) & std::byte{1}) != std::byte{0};
}

std::size_t weight_of(Entry& entry) {
  return sizeof(wire::Header) + entry.size + entry.bulk().size();
}

void disown(Source& source) {
  if (source.owner != nullptr) {
    --std::exchange(source.owner, nullptr)->frames_in_ring;
  }
}

}  // namespace

Entry* TxRing::next(const Entry& entry) const {
  std::byte* const end =
      const_cast<Entry&>(entry).body() - sizeof entry + length_of(entry.kind, entry.size);
  return at(end == wrap_ ? start() : end);
}

bool TxRing::wrap_or_grow(BlockPool& pool, std::size_t length) {
  // A word stays free in front of the tail, so that a full ring does not look empty.
  if (!empty() && wrap_ == nullptr && start() + length + 8 <= tail_) {
    wrap_ = std::exchange(head_, start());
    return true;
  }
  BlockPtr larger =
      pool.take(block_ ? block_->capacity + std::max(block_->capacity, length) : length);
  if (!larger) {
    return false;
  }
  std::byte* to = larger->bytes().data();
  for (Entry* entry = at(tail_); entry != nullptr; entry = next(*entry)) {
    auto* const moved = ::new (to) Entry(*entry);
    copy_bytes(moved->body(), {entry->body(), entry->size});
    if (Source* const source = entry->source()) {
      std::construct_at(moved->source(), std::move(*source));
      std::destroy_at(source);
    }
    to += length_of(entry->kind, entry->size);
  }
  block_ = std::move(larger);
  head_ = to;
  tail_ = start();
  wrap_ = nullptr;
  end_ = start() + block_->capacity;
  return true;
}

void TxRing::put_on(LaneState& lane, Entry& entry) {
  entry.lane = &lane;
  entry.serial = lane.stats.on_sent(weight_of(entry));
  if (lane.congestion) {
    lane.congestion->on_sent(entry.serial, weight_of(entry),
                             (entry.flags & wire::flag::ack_now) != 0);
  }
}

void TxRing::on_received(std::uint32_t received, Deadline now) {
  while (!empty() && wire::before(at(tail_)->number, received)) {
    on_arrived(*at(tail_), now);
    pop();
  }
}

void TxRing::on_selective(std::uint32_t received, Bytes bitmap, Deadline now) {
  for (Entry* entry = at(tail_); entry != nullptr; entry = next(*entry)) {
    if (has_bit(bitmap, entry->number - received)) {
      on_arrived(*entry, now);
    }
  }
  for (Entry* entry = at(tail_); entry != nullptr; entry = next(*entry)) {
    if (entry->lane != nullptr && !wire::before(entry->lane->arrived_serial, entry->serial)) {
      make_due(*entry);
    }
  }
}

void TxRing::on_arrived(Entry& entry, Deadline now) {
  if (std::exchange(entry.arrived, true)) {
    return;
  }
  if (LaneState* const lane = std::exchange(entry.lane, nullptr)) {
    lane->stats.on_arrived(entry.serial, weight_of(entry), now);
    if (lane->congestion) {
      lane->congestion->on_arrived(entry.serial, weight_of(entry), entry.replayed, now);
    }
    const pmd::Capabilities& can = lane->outlet->capabilities();
    const std::uint32_t passed = entry.serial - reordering_on(*lane);
    // Of a frame that was sent twice, nobody knows which copy came. And on a lane that reorders
    // but loses nothing, what has been overtaken is still coming.
    const bool telling = !entry.replayed && (can.ordered || !can.lossless);
    if (telling && wire::before(lane->arrived_serial, passed)) {
      lane->arrived_serial = passed;
    }
  } else {
    --due_;
  }
  if (Source* const source = entry.source()) {
    disown(*source);
    source->staged.reset();
  }
}

void TxRing::make_due(Entry& entry) {
  LaneState& lane = *std::exchange(entry.lane, nullptr);
  lane.stats.on_written_off(entry.serial, weight_of(entry));
  if (lane.congestion) {
    lane.congestion->on_lost(entry.serial, weight_of(entry));
  }
  ++due_;
}

void TxRing::pop() {
  Entry& entry = *at(tail_);
  if (Source* const source = entry.source()) {
    disown(*source);
    std::destroy_at(source);
  }
  tail_ += length_of(entry.kind, entry.size);
  if (tail_ == wrap_) {
    tail_ = start();
    wrap_ = nullptr;
  }
  if (empty()) {
    head_ = tail_ = start();  // A session that keeps up stays within a few cache lines.
  }
}

void TxRing::write_off(const LaneState& lane) {
  for (Entry* entry = at(tail_); entry != nullptr; entry = next(*entry)) {
    if (entry->lane == &lane) {
      make_due(*entry);
    }
  }
}

void TxRing::withdraw(SourceOwner& owner) {
  for (Entry* entry = at(tail_); owner.frames_in_ring != 0; entry = next(*entry)) {
    if (Source* const source = entry->source(); source != nullptr && source->owner == &owner) {
      disown(*source);
      source->withdrawn = true;
    }
  }
}

void TxRing::clear() {
  while (!empty()) {
    pop();
  }
  due_ = 0;
  head_ = tail_ = end_ = nullptr;
  block_.reset();
}

Entry* TxRing::next_due(const Entry* previous) const {
  if (!has_due()) {
    return nullptr;
  }
  Entry* entry = previous == nullptr ? at(tail_) : next(*previous);
  while (entry != nullptr && (entry->lane != nullptr || entry->arrived)) {
    entry = next(*entry);
  }
  return entry;
}

void TxRing::on_resent(Entry& entry, LaneState& lane) {
  entry.replayed = true;
  if (const Source* const source = entry.source(); source != nullptr && source->owner != nullptr) {
    ++source->owner->replays;
  }
  put_on(lane, entry);
  --due_;
}

}  // namespace railyard
