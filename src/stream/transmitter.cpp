#include "stream/transmitter.hpp"

#include <rte_hash_crc.h>

namespace railyard {
namespace {

// Below this, a copy into the lane costs less than a system call of its own.
constexpr std::size_t shortest_tail = 16 * kib;
// Short enough that the receiver copies one frame out while the sender copies the next in, and that
// lanes of unequal speed end a transfer together.
constexpr std::size_t short_slice = 64 * kib;
constexpr std::size_t short_entry =
    TxRing::length_of(wire::Kind::messages, Transmitter::short_body);

/// A checksum is taken over a copy, since the application may be changing a region meanwhile.
bool goes_as_tail(const LaneState& lane, std::size_t size) {
  return size >= shortest_tail && size <= lane.outlet->capabilities().tail_size &&
         lane.trailer_size == 0;
}

/// A longer slice is cheaper by the byte, but holds up other sessions and lengthens the lane's
/// timeout. So it grows beyond a quantum only on a fast lane of a worker that has nothing else to
/// do.
std::size_t longest_slice(const LaneState& lane, const WorkerContext& worker) {
  constexpr double nanoseconds = 500'000;
  const auto affordable = static_cast<std::size_t>(lane.stats.rate() * nanoseconds);
  return worker.is_shared() ? Transmitter::quantum
                            : std::clamp(affordable, Transmitter::quantum, Transmitter::slice_size);
}

}  // namespace

std::uint32_t checksum(Bytes bytes) {
  return ~rte_hash_crc(bytes.data(), static_cast<std::uint32_t>(bytes.size()), ~0U);
}

std::byte* Transmitter::make_room(wire::Kind kind, std::size_t size) {
  if (credits_for(size) > spendable(kind)) [[unlikely]] {
    count_credit_stall();
    return nullptr;
  }
  LaneState* lane = lanes_.for_frame(size);
  if (lane == nullptr) [[unlikely]] {
    return nullptr;
  }
  if (size > lane->longest_body()) [[unlikely]] {
    lane = lanes_.primary();  // The frame was made to fit that one.
  }
  const bool plain = kind == wire::Kind::messages && size <= short_body &&
                     lane == lanes_.primary() && lane->trailer_size == 0 && !lane->congestion;
  // The ring wraps or grows before a window opens, unless it has room for half of the credits.
  std::byte* const body = claim_for_new(*lane, kind, size, plain ? peak_ / 2 * short_entry : size);
  // A lane that is falling behind shares its frames with the others, one by one.
  if (body != nullptr && plain &&
      (lanes_.size() == 1 || lane->stats.in_flight() < LaneSet::keeping_up)) {
    open_window();
  }
  return body;
}

/// `kept` is how much of the body the ring must have room for.
std::byte* Transmitter::claim_for_new(LaneState& lane, wire::Kind kind, std::size_t size,
                                      std::size_t kept) {
  close_window();
  if (&lane != lane_) {
    update_counters();
  }
  lane_ = &lane;
  outlet_ = lane.outlet;
  keeps_frames_ = lane.keeps_frames;
  if (keeps_frames_ && !ring_.reserve(*worker_.blocks(), TxRing::length_of(kind, kept))) {
    listener_.abort(Errc::no_memory);
    return nullptr;
  }
  return claim(lane, size);
}

std::byte* Transmitter::claim(LaneState& lane, std::size_t size) {
  std::byte* const frame = lane.outlet->claim(lane.overhead() + size);
  if (frame == nullptr) [[unlikely]] {
    note_stall(lane);
    return nullptr;
  }
  return frame + sizeof(wire::Header);
}

/// All of a window's frames have the same flags, so it ends where they would begin to ask for more
/// credits.
void Transmitter::open_window() {
  const bool low = runs_low_after(1);
  std::size_t frames = spendable(wire::Kind::messages);
  frames = low ? frames : std::min<std::size_t>(frames, available() - peak_ / 2 - 1);
  frames = keeps_frames_ ? std::min(frames, ring_.room() / short_entry) : frames;
  window_flags_ = low ? wire::flag::credit_request : 0;
  window_end_ = next_number() + static_cast<std::uint32_t>(frames);
}

void Transmitter::fill_long(LaneState& lane, std::byte* to, Bytes payload) {
  if (payload.size() >= pmd::long_payload_size) {
    lane.outlet->copy_in(to, payload);
  } else {
    copy_bytes(to, payload);
  }
}

void Transmitter::commit_outside_window(std::byte* body, wire::Kind kind, std::size_t size,
                                        std::uint8_t flags) {
  const std::uint32_t number = next_number();
  flags = number_frame(body, kind, size, flags);
  if (keeps_frames_) {
    TxRing::Entry& entry = ring_.push(number, kind, size, flags);
    copy_bytes(entry.body(), {body, size});
    TxRing::put_on(*lane_, entry);
  }
  send_claimed(*lane_, body, size, flush_mode(kind));
}

/// Pays for a new frame with `size` bytes of body and tail, and writes its header. Gives all its
/// flags.
std::uint8_t Transmitter::number_frame(std::byte* body, wire::Kind kind, std::size_t size,
                                       std::uint8_t flags) {
  const std::uint32_t number = next_number();
  bool asks = runs_low_after(credits_for(size));
  if (const Congestion* const congestion = lane_->congestion.get()) {
    // Credits that the congestion window leaves no use for would be missed by other senders. Each
    // request doubles them, so there is one at a time.
    asks = asks && peak_ < 3 * lanes_.size() * congestion->window() &&
           number - last_credit_request_ > number - peer_received_;
    last_credit_request_ = asks ? number : last_credit_request_;
    flags |= congestion->wants_ack() ? wire::flag::ack_now : std::uint8_t{0};
  }
  flags |= asks ? wire::flag::credit_request : std::uint8_t{0};
  credit_end_ -= credits_for(size) - 1;
  write_header(body - sizeof(wire::Header), number, kind, flags, number + 1);
  schedule();  // The service starts the clock by which a silent lane is found.
  return flags;
}

void Transmitter::send_claimed(LaneState& lane, std::byte* body, std::size_t size,
                               pmd::Flush flush) {
  if (lane.trailer_size != 0) [[unlikely]] {
    store(body + size, checksum({body - sizeof(wire::Header), sizeof(wire::Header) + size}));
  }
  lane.outlet->commit(lane.overhead() + size, flush);
  if (flush == pmd::Flush::later) {
    lane.unflushed = unflushed_ = true;
  }
}

void Transmitter::send_with_bulk(LaneState& lane, std::byte* body, std::size_t size, Bytes bulk) {
  if (goes_as_tail(lane, bulk.size())) {
    lane.tails()->commit_with_tail(sizeof(wire::Header) + size, bulk);
  } else {
    fill_long(lane, body + size, bulk);
    send_claimed(lane, body, size + bulk.size(), pmd::Flush::later);
  }
}

bool Transmitter::send(wire::Kind kind, Bytes body, std::uint8_t flags) {
  const Room room = begin(kind, body.size());
  if (room) {
    copy_bytes(room.body, body);
    commit(room, kind, body.size(), flags);
  }
  return static_cast<bool>(room);
}

std::optional<std::size_t> Transmitter::send_data(wire::Kind kind, const wire::Data& where,
                                                  Source source, const Placement& buffers,
                                                  std::uint8_t flags_at_end) {
  if (spendable(kind) == 0) {
    count_credit_stall();
    return std::nullopt;
  }
  std::size_t size =
      std::min(source.bytes.size(), spendable(kind) * wire::credit_size - sizeof where);
  const auto [lane, equals] = lanes_.for_slice(std::min(size, short_slice), buffers);
  if (lane == nullptr) {
    return std::nullopt;
  }
  size = std::min(size, equals > 1 ? short_slice : longest_slice(*lane, worker_));
  const std::size_t tail_size = std::min(size, lane->outlet->capabilities().tail_size);
  const bool as_tail = goes_as_tail(*lane, tail_size);
  size = as_tail ? tail_size
                 : std::min({size, lane->longest_unsplit_body() - sizeof where, short_slice});
  std::byte* const body =
      claim_for_new(*lane, kind, sizeof where + (as_tail ? 0 : size), sizeof where);
  if (body == nullptr) {
    return std::nullopt;
  }
  std::uint8_t flags = size == source.bytes.size() ? flags_at_end : 0;
  flags |= equals > 1 ? wire::flag::ack_now : std::uint8_t{0};
  const Bytes bulk = source.bytes = source.bytes.first(size);
  const std::uint32_t number = next_number();
  uncounted_bytes_ += sizeof(wire::Header) + sizeof where + size;
  note_kind(kind, 0);
  flags = number_frame(body, kind, sizeof where + size, flags);
  store(body, where);
  if (keeps_frames_) {
    TxRing::Entry& entry = ring_.push(number, kind, sizeof where, flags);
    store(entry.body(), where);
    if (source.owner != nullptr) {
      ++source.owner->frames_in_ring;
    }
    std::construct_at(entry.source(), std::move(source));
    TxRing::put_on(*lane, entry);
  }
  send_with_bulk(*lane, body, sizeof where, bulk);
  // Held until a small window is full, the frame would make the two ends take turns.
  if (lane->congestion && (flags & wire::flag::ack_now) != 0) {
    lane->outlet->flush();
  }
  return size;
}

void Transmitter::send_again(LaneState& lane, std::byte* body, std::size_t size,
                             std::uint32_t number, wire::Kind kind, std::uint8_t flags) {
  write_header(body - sizeof(wire::Header), number, kind, flags, next_number());
  set_ack(Ack::none);
  send_claimed(lane, body, size, pmd::Flush::later);
}

bool Transmitter::signal(LaneState& lane, wire::Kind kind, Bytes body, std::size_t padded_size) {
  const std::size_t size = std::max(body.size(), padded_size);
  std::byte* const room = claim(lane, size);
  if (room == nullptr) {
    return false;
  }
  copy_bytes(room, body);
  std::fill(room + body.size(), room + size, std::byte{0});
  // The lane may be a doubtful one, so what this header tells stays owed.
  const bool was_owed = owes_ack() || ack() == Ack::urgent;
  send_again(lane, room, size, next_number(), kind, 0);
  set_ack(was_owed ? Ack::urgent : Ack::none);
  return true;
}

bool Transmitter::resend() {
  std::size_t moved = 0;
  for (TxRing::Entry* entry = ring_.next_due(nullptr); entry != nullptr;
       entry = ring_.next_due(entry)) {
    if (moved >= quantum) {
      return true;
    }
    const std::size_t size = entry->size + entry->bulk().size();
    // A frame that is half sent stays on its lane, so that it gets to its end.
    LaneState* lane = cut_.number == entry->number ? lanes_.find(cut_.lane) : nullptr;
    lane = lane != nullptr && lane->usable() ? lane : lanes_.for_frame(size);
    if (lane == nullptr || lane->is_congested() || !resend(*entry, *lane)) {
      break;
    }
    cut_ = {};
    moved += size;
    ring_.on_resent(*entry, *lane);
    lane->counters.replayed_frames.add();
  }
  return false;
}

bool Transmitter::resend(TxRing::Entry& entry, LaneState& lane) {
  entry.flags |= lane.congestion ? wire::flag::ack_now : std::uint8_t{0};
  const KeyTable::Reader keys = worker_.read_keys();
  const Source* const source = entry.source();
  const bool gone =
      source != nullptr &&
      (source->withdrawn || (source->owner != nullptr ? listener_.has_lost_memory(*source->owner)
                                                      : keys.find(source->key) == nullptr));
  const std::uint64_t bulk_size = entry.bulk().size();
  const Bytes bulk = gone ? bytes_of(bulk_size) : entry.bulk();
  const std::size_t size = entry.size + (goes_as_tail(lane, bulk.size()) ? 0 : bulk.size());
  if (size > lane.longest_body()) {
    return resend_in_fragments(entry, lane);
  }
  std::byte* const body = claim(lane, size);
  if (body == nullptr) {
    return false;
  }
  copy_bytes(body, {entry.body(), entry.size});
  lane.counters.tx_bytes.add(sizeof(wire::Header) + entry.size + bulk.size());
  write_header(body - sizeof(wire::Header), entry.number, entry.kind,
               entry.flags | (gone ? wire::flag::tombstone : 0), next_number());
  set_ack(Ack::none);
  send_with_bulk(lane, body, entry.size, bulk);
  return true;
}

bool Transmitter::resend_in_fragments(TxRing::Entry& entry, LaneState& lane) {
  if (cut_.number != entry.number || cut_.lane != lane.id) {
    cut_ = {entry.number, lane.id, 0};
  }
  const auto part_of = [](Bytes bytes, std::size_t offset, std::size_t most) {
    bytes = bytes.subspan(std::min(offset, bytes.size()));
    return bytes.first(std::min(most, bytes.size()));
  };
  const auto whole = static_cast<std::uint32_t>(entry.size + entry.bulk().size());
  for (; cut_.next_index * wire::fragment_size < whole; ++cut_.next_index) {
    const std::size_t offset = cut_.next_index * wire::fragment_size;
    const Bytes head = part_of({entry.body(), entry.size}, offset, wire::fragment_size);
    const Bytes bulk = part_of(entry.bulk(), offset - std::min<std::size_t>(offset, entry.size),
                               wire::fragment_size - head.size());
    const std::size_t size = sizeof(wire::Fragment) + head.size() + bulk.size();
    std::byte* const body = lane.is_congested() ? nullptr : claim(lane, size);
    if (body == nullptr) {
      return false;
    }
    if (lane.congestion) {
      lane.congestion->on_fragment(size);
      lane.stats.take_serial();  // The probe that follows it must differ from those before.
    }
    store(body, wire::Fragment{whole, cut_.next_index, entry.kind, 0});
    copy_bytes(body + sizeof(wire::Fragment), head);
    copy_bytes(body + sizeof(wire::Fragment) + head.size(), bulk);
    lane.counters.tx_bytes.add(sizeof(wire::Header) + size);
    send_again(lane, body, size, entry.number, wire::Kind::fragment, entry.flags);
  }
  return true;
}

void Transmitter::update_counters() {
  if (uncounted_bytes_ == 0) {
    return;
  }
  lane_->counters.tx_bytes.add(std::exchange(uncounted_bytes_, 0));
  lane_->unflushed = unflushed_ = true;
  if (const std::uint32_t messages = next_number() - std::exchange(counted_end_, next_number())) {
    lane_->counters.tx_messages.add(messages);
    worker_.note_activity();
  }
}

void Transmitter::flush_lanes() {
  update_counters();
  unflushed_ = false;
  for (const auto& lane : lanes_) {
    if (std::exchange(lane->unflushed, false)) {
      lane->outlet->flush();
    }
  }
}

// A stall counts once, however often the sender tries before it gets on.

[[gnu::noinline]] void Transmitter::count_credit_stall() {
  LaneState* const lane = lanes_.primary();
  if (lane != nullptr && std::exchange(starved_at_, next_number()) != next_number()) {
    lane->counters.credit_stalls.add();
  }
}

[[gnu::noinline]] void Transmitter::note_stall(LaneState& lane) {
  update_counters();
  stalled_ = true;
  const std::uint64_t moved = lane.counters.tx_bytes.get() + lane.counters.rx_bytes.get();
  if (std::exchange(lane.full_at, moved) != moved) {
    lane.counters.queue_stalls.add();
  }
}

void Transmitter::reserve_half(bool wanted) {
  const unsigned reserve = std::max(worker_.settings().credit_reserve, wanted ? peak_ / 2 : 0);
  if (std::exchange(reserve_, reserve) != reserve) {
    close_window();
  }
}

void Transmitter::give_back_credits() {
  const std::uint32_t surplus = available() - std::min(available(), wire::base_credits);
  if (surplus != 0 && send(wire::Kind::give_back, bytes_of(surplus))) {
    spend(surplus);
    peak_ -= surplus;
  }
}

void Transmitter::release_ring() {
  if (ring_.empty()) {
    close_window();
    ring_.clear();
  }
}

std::size_t Transmitter::longest_body() const {
  const LaneState* const lane = lanes_.primary();
  if (lane == nullptr) {
    return wire::credit_size;
  }
  // Two must fit in the credits, or sender and receiver would take turns.
  const unsigned credits = peak_ - worker_.settings().credit_reserve;
  const std::size_t affordable = std::max(credits / 2, 1U) * wire::credit_size;
  // The frame may take another lane, with a smaller MTU.
  const std::size_t anywhere =
      lane->congestion ? pmd::standard_frame_size - lane->overhead() : SIZE_MAX;
  return std::min({lane->longest_body(), affordable, anywhere});
}

}  // namespace railyard
