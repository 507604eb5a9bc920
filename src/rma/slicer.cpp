#include "rma/slicer.hpp"

#include <array>

#include "base/access.hpp"

namespace railyard {
namespace {

// Below this, a copy through a frame is quicker than a system call at the target.
constexpr std::size_t shortest_read_by_target = 32 * kib;
// This many keep the NIC busy while a batch is read back, and a cancelled operation waits little.
constexpr unsigned most_posted_copies = 8;
// The longest batch of a transfer that several lanes share.
constexpr std::size_t shared_batch = 256 * kib;
// No cache holds the pages of a list that is this long.
constexpr std::size_t larger_than_caches = 32 * mib;

}  // namespace

template <Transfer::Direction direction>
[[gnu::flatten]] bool Slicer::copy_now(const Range& range) {
  const LaneState* const lane = stream_.lanes().primary();
  if (range.size - 1 >= small_message_size || range.local == nullptr || range.remote == nullptr ||
      lane == nullptr || lane->faulty) {
    return false;
  }
  constexpr bool put = direction == Transfer::Direction::put;
  constexpr Rights needed = put ? Rights::write : Rights::read;
  const RegionCore* const region = Access::core(*range.local);
  const KeyFields key = fields_of(*range.remote);
  const Grants::Grant* const grant = grants_.of(*lane).find(key.name);
  if (grant == nullptr || grant->mapped.bytes == nullptr || grant->key != key.name ||
      key.incarnation != stream_.peer_incarnation() || !allows(key.rights, needed) ||
      !allows(static_cast<Rights>(grant->import.memory.rights), needed) ||
      !within(range.remote_offset, range.size, std::min(key.size, grant->size)) ||
      region == nullptr || &region->domain() != &stream_.worker().memory() || region->place() ||
      !within(range.local_offset, range.size, region->bytes().size()) ||
      (put ? late_writes_.may_land() : region->read_only()) || !grant->mapped.stands()) {
    return false;
  }
  std::byte* const local = region->bytes().data() + range.local_offset;
  std::byte* const remote = grant->mapped.bytes + range.remote_offset;
  stream_.worker().note_activity();
  (put ? lane->counters.tx_bytes : lane->counters.rx_bytes).add(range.size);
  if (put) {
    copy_bytes(remote, {local, range.size});
    return true;
  }
  copy_bytes(local, {remote, range.size});
  read_barrier();  // If it read anything written after a withdrawal, it now sees the withdrawal.
  if (!grant->mapped.stands()) [[unlikely]] {
    std::memset(local, 0, range.size);
    return false;
  }
  return true;
}

template bool Slicer::copy_now<Transfer::Direction::put>(const Range&);
template bool Slicer::copy_now<Transfer::Direction::get>(const Range&);

/// Fails the operation, or with "try again" leaves it for the next poll.
Step Slicer::refuse(Op& op, const Error& reason) {
  if (reason.code() != Errc::try_again) {
    ops_.fail(op, reason);
  }
  stream_.poll_again();
  return std::nullopt;
}

Step Slicer::step(Op& op, bool oldest) {
  const KeyTable::Reader keys = stream_.worker().read_keys();
  if (op.lost_memory(stream_.worker().memory())) {
    return refuse(op, op.loss());
  }
  const Transfer& transfer = *op.transfer;
  if (all_started(transfer)) {
    // If earlier slices went in frames and the last did not, the target has yet to hear the end.
    return transfer.awaits_done ? request(op, wire::Kind::get) : 0;
  }
  const Cursor cursor(transfer);
  const Segment& segment = cursor.segment();
  const Placement buffers = placement_of(segment, stream_.lanes());
  const LaneSet::Choice choice =
      stream_.lanes().for_slice(std::min(transfer.segments.total_bytes(), shared_batch), buffers);
  if (choice.lane == nullptr) {
    return std::nullopt;
  }
  const bool devices = transfer.segments.touch_devices() && !segment.local.empty();
  if (devices && !transfer.frames_only) [[unlikely]] {
    LaneState& lane = *choice.lane;
    if (lane.outlet->capabilities().same_host && segment.region->place() && segment.peer_device &&
        segment.region->place().use->mode != GpuMemory::staged) {
      return is_put(transfer) ? devices_.put_shared(op, lane, keys) : devices_.get_shared(op, lane);
    }
    const Status ready = gpu_lanes_.should_wait(buffers.gpus, lane) ? Error(Errc::try_again)
                                                                    : lane.prepare(*segment.region);
    if (!ready) {
      return refuse(op, ready.error());
    }
  }
  bool unknown = false;
  if (usable_grant(*choice.lane, transfer, segment, unknown) != nullptr) {
    return transfer.refused_by_nic ? refuse(op, Errc::mapping_failed) : copy(op, choice);
  }
  if (unknown) {
    grants_.of(*choice.lane).ask(cursor);
  }
  if (unknown && (devices || transfer.segments.total_bytes() > small_message_size)) {
    return std::nullopt;
  }
  if (!is_put(transfer)) {
    const Status allowed =
        devices && segment.region->place() ? segment.region->place().may_stage() : Status();
    return allowed ? request(op, wire::Kind::get) : refuse(op, allowed.error());
  }
  const bool target_reads = !transfer.frames_only && !transfer.segments.touch_devices() &&
                            transfer.segments.total_bytes() >= shortest_read_by_target &&
                            op.lend(*stream_.lanes().primary(), cursor.local()).has_value();
  return target_reads ? request(op, wire::Kind::put_from) : send_put(op, oldest);
}

/// Whatever a grant does not cover goes in frames, where the target names the reason if it refuses.
const Grants::Grant* Slicer::usable_grant(const LaneState& lane, const Transfer& transfer,
                                          const Segment& segment, bool& unknown) {
  const pmd::Capabilities& can = lane.outlet->capabilities();
  const bool worth_writing =
      transfer.segments.total_bytes() >= can.shortest_write || transfer.segments.touch_devices();
  const bool offered = is_put(transfer) ? can.writes && worth_writing : can.reads;
  if (transfer.frames_only || segment.local.empty() || !offered || !lane.reaches(*segment.region)) {
    return nullptr;
  }
  const Grants::Grant* const grant = grants_.of(lane).find(segment.key);
  unknown = grant == nullptr;
  const bool usable = grant != nullptr && grant->key == segment.key &&
                      allows(static_cast<Rights>(grant->import.memory.rights),
                             is_put(transfer) ? Rights::write : Rights::read) &&
                      within(segment.remote_offset, segment.local.size(), grant->size);
  return usable ? grant : nullptr;
}

Step Slicer::copy(Op& op, const LaneSet::Choice& choice) {
  Transfer& transfer = *op.transfer;
  LaneState& lane = *choice.lane;
  // Without a NIC, this worker makes the copy.
  const std::size_t longest = lane.port.needs_registration ? Stream::slice_size : Stream::quantum;
  const std::size_t most = choice.equals > 1 ? shared_batch : longest;
  // Copies that wait on a silent lane must not hold up the rest, or the transfers behind it.
  const unsigned most_posted = most_posted_copies * choice.equals;
  if (transfer.posted_copies >= most_posted &&
      transfer.posted_copies >= most_posted + posted_.stranded(op)) {
    return std::nullopt;
  }
  std::array<pmd::Copy, pmd::max_copies> copies;
  std::size_t count = 0;
  std::size_t total = 0;
  pmd::GroupMask groups = 0;
  Cursor cursor(transfer);
  const Placement buffers = placement_of(cursor.segment(), stream_.lanes());
  for (bool unknown = false; !cursor.at_end() && count < copies.size() && total < most;) {
    const Grants::Grant* const grant = usable_grant(lane, transfer, cursor.segment(), unknown);
    if (grant == nullptr ||
        (count != 0 && placement_of(cursor.segment(), stream_.lanes()) != buffers)) {
      break;
    }
    const auto here = lane.piece_at(*cursor.segment().region, cursor.local().data());
    const auto there = grant->extent_at(cursor.remote_offset());
    const MutableBytes local = cursor.local(std::min({most - total, here.reach, there.size}));
    copies[count++] = {local.data(), here.handle.local, there.address, there.key, local.size()};
    transfer.owes_flush = transfer.owes_flush || (grant->needs_flush && is_put(transfer));
    groups |= mask_of(group_of(grant->key.id));
    total += local.size();
    cursor.advance(local.size());
  }

  if (count > 1 && transfer.segments.total_bytes() >= larger_than_caches && lane.same_host()) {
    lane.same_host()->expect_cold_pages();
  }
  const std::span batch(copies.data(), count);
  const std::size_t cookie = posted_.next_cookie();
  const pmd::CopyState state =
      is_put(transfer) ? lane.driver->write(batch, cookie) : lane.driver->read(batch, cookie);
  if (state == pmd::CopyState::busy) {
    stream_.note_stall(lane);
    return std::nullopt;
  }
  if (state == pmd::CopyState::refused) {
    transfer.frames_only = true;
    grants_.of(lane).forget(groups);
    return total;
  }
  if (state == pmd::CopyState::posted) {
    if (op.token) {
      op.token->share_with(lane.gate);
    }
    posted_.add(op, lane, total, groups);
  }
  op.reached_peer = transfer.copied = true;
  (is_put(transfer) ? lane.counters.tx_bytes : lane.counters.rx_bytes).add(total);
  cursor.commit(transfer);
  return total;
}

Step Slicer::request(Op& op, wire::Kind kind) {
  const unsigned credits = stream_.spendable(kind);
  constexpr std::size_t longest = sizeof(wire::Request) + pmd::max_copies * sizeof(wire::Piece);
  static_assert(longest <= wire::credit_size);
  Transfer& transfer = *op.transfer;
  Cursor cursor(transfer);
  const std::size_t pieces =
      std::min(transfer.segments.all().size() - cursor.index(), pmd::max_copies);
  const Stream::Room room =
      stream_.begin(kind, sizeof(wire::Request) + pieces * sizeof(wire::Piece));
  if (!room) {
    return std::nullopt;
  }
  const LaneState& lane = *stream_.lanes().primary();
  store(room.body, wire::Request{static_cast<std::uint64_t>(op.id), lane.id});
  std::size_t size = sizeof(wire::Request);
  std::size_t total = 0;
  const std::size_t most = std::min(Stream::slice_size, credits * wire::requested_bytes_per_credit);
  for (std::size_t count = 0; count < pieces && total < most; ++count) {
    if (count != 0 && transfer.segments.touch_devices() && cursor.changes_memory()) {
      break;  // The next may have a better way.
    }
    const MutableBytes local = cursor.local(most - total);
    wire::Piece piece{cursor.segment().key, cursor.remote_offset(), local.size(), cursor.index(),
                      cursor.offset()};
    if (kind == wire::Kind::put_from) {
      // If the lane has just stopped lending, the target cannot read this, and asks for a resend.
      const auto source = op.lend(lane, local).value_or(pmd::RemoteMemory{});
      if (count == 0 || cursor.changes_memory()) {
        cursor.segment().region->token().share_with(lane.gate);
      }
      piece.place = source.key;
      piece.place_offset = source.address;
    }
    store(room.body + size, piece);
    size += sizeof piece;
    total += local.size();
    cursor.advance(local.size());
  }
  stream_.spend(wire::surcharge(total));
  stream_.commit(room, kind, size, cursor.at_end() ? wire::flag::last : 0);
  transfer.awaited_bytes += kind == wire::Kind::get ? total : 0;
  lane.counters.tx_bytes.add(kind == wire::Kind::put_from ? total : 0);
  cursor.commit_frame(op);
  return total;
}

Step Slicer::send_put(Op& op, bool oldest) {
  Transfer& transfer = *op.transfer;
  Cursor cursor(transfer);
  const wire::Data where{static_cast<std::uint64_t>(op.id), cursor.remote_offset(), 0,
                         cursor.segment().key};
  const bool staged = cursor.segment().region->place() && !cursor.local().empty();
  Result<Source> source = staged ? devices_.stage(op, cursor, oldest) : Source{cursor.local()};
  if (!source) {
    return refuse(op, source.error());
  }
  source->owner = &op;
  const bool last = cursor.index() + 1 == transfer.segments.all().size() &&
                    source->bytes.size() == cursor.local().size();
  const Step sent = stream_.send_data(wire::Kind::put, where, std::move(*source),
                                      placement_of(cursor.segment(), stream_.lanes()),
                                      last ? wire::flag::last : 0);
  if (sent && staged) {
    devices_.consume(*sent, oldest);
  }
  if (sent) {
    cursor.advance(*sent);
    cursor.commit_frame(op);
  }
  return sent;
}

}  // namespace railyard
