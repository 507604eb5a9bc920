#include "session/link.hpp"

#include <rte_hash_crc.h>

#include "session/session_core.hpp"

namespace railyard {
namespace {

// Below this, a copy into the lane costs less than a system call of its own.
constexpr std::size_t shortest_tail = 16 * kib;
// Short enough that the receiver copies one frame out while the sender copies the next in, and that
// lanes of unequal speed end a transfer together.
constexpr std::size_t short_slice = 64 * kib;

}  // namespace

std::uint32_t checksum(Bytes bytes) {
  return ~rte_hash_crc(bytes.data(), static_cast<std::uint32_t>(bytes.size()), ~0U);
}

Path& Link::add(std::unique_ptr<Path> path, std::uint32_t turn) {
  inbound_ = inbound_ != nullptr ? inbound_ : &path->counters;
  return paths_.add(std::move(path), turn);
}

std::unique_ptr<Path> Link::remove(Path& path) {
  if (inbound_ == &path.counters) {
    closed_inbound_ = path.shared_counters;
  }
  replay_.write_off(path);
  heard_on_ = heard_on_ == &path ? nullptr : heard_on_;
  short_way_ = nullptr;
  return paths_.remove(path);
}

void Link::close() {
  replay_.clear();
  early_.clear();
  fragments_.clear();
  receiving_.reset(host_.credit_pool());
}

bool Link::send(wire::Kind kind, Bytes body, std::uint8_t flags) {
  std::byte* const room = begin(kind, body.size());
  if (room != nullptr) {
    copy_bytes(room, body);
    commit(kind, body.size(), flags);
  }
  return room != nullptr;
}

[[gnu::noinline, gnu::flatten]] bool Link::send_any_message(wire::Record record, Bytes payload,
                                                            pmd::Flush flush) {
  const std::size_t size = sizeof record + payload.size();
  std::byte* const body = begin(wire::Kind::messages, size);
  if (body != nullptr) {
    store(body, record);
    copy_bytes(body + sizeof record, payload);
    commit(wire::Kind::messages, size, 0, flush);
    outbound().tx_messages.add();
  }
  return body != nullptr;
}

/// A checksum is taken over a copy, since the application may be changing a region meanwhile.
bool Link::goes_as_tail(const Path& path, std::size_t size) {
  return size >= shortest_tail && size <= path.outlet->capabilities().tail_size &&
         path.trailer_size == 0;
}

std::optional<std::size_t> Link::send_data(wire::Kind kind, const wire::Data& where, Source source,
                                           const Placement& buffers, std::uint8_t flags_at_end) {
  if (spendable(kind) == 0) {
    count_credit_stall();
    return std::nullopt;
  }
  std::size_t size =
      std::min(source.bytes.size(), spendable(kind) * wire::credit_size - sizeof where);
  const auto [path, equals] = paths_.for_slice(std::min(size, short_slice), buffers);
  if (path == nullptr) {
    return std::nullopt;
  }
  size = std::min(size, equals > 1 ? short_slice : SIZE_MAX);
  const std::size_t tail_size = std::min(size, path->outlet->capabilities().tail_size);
  const bool as_tail = goes_as_tail(*path, tail_size);
  size = as_tail ? tail_size
                 : std::min({size, path->longest_unsplit_body() - sizeof where, short_slice});

  std::byte* const body = claim(*path, sizeof where + (as_tail ? 0 : size));
  if (body == nullptr) {
    return std::nullopt;
  }
  std::uint8_t flags = size == source.bytes.size() ? flags_at_end : 0;
  flags |= equals > 1 ? wire::flag::ack_now : std::uint8_t{0};
  source.bytes = source.bytes.first(size);
  flags = number_frame(kind, sizeof where + size, flags);
  if (path->keeps_frames) {
    store(body, where);
    keep(sizeof where, &source);
  }
  send_claimed(bytes_of(where), source.bytes, as_tail);
  // Held until a small window is full, it would make the two ends take turns.
  if (path->congestion && (flags & wire::flag::ack_now) != 0) {
    path->outlet->flush();
  }
  return size;
}

void Link::send_claimed(Bytes head, Bytes data, bool as_tail) {
  std::byte* const body = frame_ + sizeof(wire::Header);
  copy_bytes(body, head);
  path_->counters.tx_bytes.add(sizeof(wire::Header) + head.size() + data.size());
  if (as_tail) {
    path_->outlet->commit_with_tail(sizeof(wire::Header) + head.size(), data);
  } else {
    fill(body + head.size(), data);
    send_claimed(head.size() + data.size());
  }
}

// A stall counts once, however often the sender tries before it gets on.

[[gnu::noinline]] void Link::count_credit_stall() {
  Path* const path = paths_.primary();
  if (path != nullptr && std::exchange(starved_at_, next_number_) != next_number_) {
    path->counters.credit_stalls.add();
  }
}

[[gnu::noinline]] void Link::note_stall(Path& path) {
  stalled_ = true;
  const std::uint64_t moved = path.counters.tx_bytes.get() + path.counters.rx_bytes.get();
  if (std::exchange(path.full_at, moved) != moved) {
    path.counters.queue_stalls.add();
  }
}

[[gnu::noinline]] void Link::keep(std::size_t size, const Source* source) {
  using wire::Header;
  // Field by field, as they were stored.
  const Replay::Label label{load<std::uint32_t>(frame_ + offsetof(Header, number)),
                            load<wire::Kind>(frame_ + offsetof(Header, kind)),
                            load<std::uint8_t>(frame_ + offsetof(Header, flags))};
  Replay::Frame* const kept = replay_.keep(*host_.blocks(), *path_, label, size, source);
  if (kept != nullptr) {
    copy_bytes(Replay::room_of(*kept), {frame_ + sizeof(Header), size});
  }
  out_of_memory_ = out_of_memory_ || kept == nullptr;
  // Its next service sets the clock by which a silent lane is found.
  path_->session.schedule();
}

[[gnu::noinline, gnu::flatten]] void Link::keep_message(wire::Record record,
                                                        const std::byte* payload) {
  Path& path = *paths_.primary();
  const Replay::Label label{next_number_, wire::Kind::messages, hunger_after(1)};
  if (Replay::Frame* const kept =
          replay_.keep(*host_.blocks(), path, label, sizeof record + record.size, nullptr)) {
    store(Replay::room_of(*kept), record);
    copy_bytes(Replay::room_of(*kept) + sizeof record, {payload, record.size});
  } else {
    out_of_memory_ = true;
  }
  path.session.schedule();
}

bool Link::signal(Path& path, wire::Kind kind, Bytes body, std::size_t padded_size) {
  const std::size_t size = std::max(body.size(), padded_size);
  std::byte* const room = claim(path, size);
  if (room == nullptr) {
    return false;
  }
  copy_bytes(room, body);
  std::fill(room + body.size(), room + size, std::byte{0});
  // Its lane may be a doubtful one, so what this header tells stays owed.
  const bool was_owed = owes_ack() || ack_ == Ack::urgent;
  write_header(next_number_, kind, 0);
  send_claimed(size);
  ack_ = was_owed ? Ack::urgent : ack_;
  return true;
}

bool Link::send_ack(Path& path, const wire::Probe* answered, std::size_t padded_size) {
  const std::size_t bitmap_size = early_.bitmap_size(expected_);
  const bool bare = answered == nullptr && bitmap_size == 0;
  const std::size_t used = bare ? 0 : sizeof(wire::Ack) + bitmap_size;
  const std::size_t size = std::max(used, padded_size);
  std::byte* const room = claim(path, size);
  if (room == nullptr) {
    return false;
  }
  if (!bare) {
    const auto bytes = static_cast<std::uint32_t>(bitmap_size);
    store(room,
          answered != nullptr ? wire::Ack{1, answered->serial, bytes} : wire::Ack{0, 0, bytes});
    early_.write_bitmap(expected_, room + sizeof(wire::Ack));
    std::fill(room + used, room + size, std::byte{0});
  }
  owes_bitmap_ = false;
  write_header(next_number_, wire::Kind::ack, 0);
  send_claimed(size);
  return true;
}

void Link::send_ack() {
  const bool trusted = heard_on_ != nullptr && heard_on_->state < Path::State::suspect;
  if (trusted && send_ack(*heard_on_)) {
    return;
  }
  if (Path* const path = paths_.primary(); path != nullptr && (path != heard_on_ || !trusted)) {
    send_ack(*path);
  }
}

std::size_t Link::longest_body() const {
  const Path* const path = paths_.primary();
  // Two must fit in the window, or sender and receiver would take turns.
  const unsigned window = sending_.peak() - host_.settings().credit_reserve;
  const std::size_t affordable = std::max(window / 2, 1U) * wire::credit_size;
  if (path == nullptr) {
    return wire::credit_size;
  }
  // The frame may take another lane, with a smaller MTU.
  const std::size_t anywhere =
      path->congestion ? pmd::standard_frame_size - path->overhead() : SIZE_MAX;
  return std::min({path->longest_body(), affordable, anywhere});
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

void Link::flush_paths() {
  for (const auto& path : paths_) {
    if (std::exchange(path->unflushed, false)) {
      path->outlet->flush();
    }
  }
}

void Link::add_trailer(std::size_t covered_size) {
  store(frame_ + covered_size, checksum({frame_, covered_size}));
}

bool Link::verify(Bytes frame) {
  const Bytes covered = frame.first(frame.size() - sizeof(wire::Trailer));
  return checksum(covered) == load<wire::Trailer>(covered.data() + covered.size());
}

}  // namespace railyard
