#include "rma/initiator.hpp"

#include <array>

#include "base/access.hpp"
#include "base/errors.hpp"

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

bool all_started(const Transfer& transfer) {
  return transfer.segment == transfer.segments.all().size();
}

/// Starts the transfer again, since what was withdrawn may have been another key of its group.
void share_again(Transfer& transfer) {
  constexpr unsigned most_attempts = 4;
  if (!std::exchange(transfer.redo_from, std::pair(0UL, 0UL))) {
    transfer.frames_only = transfer.frames_only || ++transfer.stale_shares >= most_attempts;
  }
}

std::size_t size_of(const Op& op) { return op.transfer->segments.total_bytes(); }

}  // namespace

void Initiator::start(Op& op) {
  if (!op.transfer) {
    op.blockers = transfers_;
    op.stage = Stage::blocked;
    flushes_.push_back(op);
    return;
  }
  started_since_tick_ = true;
  ++transfers_;
  op.stage = Stage::issuing;
  if (op.held_back()) {
    held_back_.push_back(op);
  } else {
    resume(op);
  }
}

void Initiator::resume(Op& op) {
  op.stage = Stage::issuing;
  issuing_.push_back(op);
  shortest_ = std::min(shortest_, size_of(op));
}

template <Transfer::Direction direction>
[[gnu::flatten]] bool Initiator::copy_now(const Range& range) {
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
      (put ? puts_must_wait() : region->read_only()) || !grant->mapped.stands()) {
    return false;
  }
  std::byte* const local = region->bytes().data() + range.local_offset;
  std::byte* const remote = grant->mapped.bytes + range.remote_offset;
  started_since_tick_ = true;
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

template bool Initiator::copy_now<Transfer::Direction::put>(const Range&);
template bool Initiator::copy_now<Transfer::Direction::get>(const Range&);

bool Initiator::pump() {
  if (owes_recalled_ && posted_.empty() && !stream_.monitor().writes_may_land() &&
      stream_.send(wire::Kind::recalled)) {
    owes_recalled_ = false;
  }
  // An empty get is answered in turn, after all that the target has received has been copied.
  if (owes_settling_ &&
      stream_.send(wire::Kind::get, bytes_of(wire::Request{}), wire::flag::last)) {
    owes_settling_ = false;
    ++settling_;
  }
  for (std::size_t moved = 0; !issuing_.empty();) {
    if (moved >= Stream::quantum) {
      return true;
    }
    Op* const oldest = issuing_.front();
    Op* const shorter = overtaker();
    Op* op = shorter != nullptr && overtaken_by_ < Stream::quantum ? shorter : oldest;
    Step started = issue(*op);
    if (!started && shorter != nullptr) {
      op = op == oldest ? shorter : oldest;
      started = issue(*op);
    }
    if (!started) {
      break;
    }
    const std::size_t cost = std::max(*started, wire::credit_size);
    moved += cost;
    overtaken_by_ = op == oldest ? overtaken_by_ - std::min(overtaken_by_, cost)
                                 : std::min(overtaken_by_ + cost, Stream::slice_size);
  }
  return false;
}

/// The shortest transfer that is shorter than the oldest, and so takes turns with it. Equal ones
/// keep their order, since taking turns would make all of them end as late as the last.
Op* Initiator::overtaker() {
  Op& oldest = *issuing_.front();
  if (size_of(oldest) <= Stream::quantum || shortest_ >= size_of(oldest)) {
    return nullptr;
  }
  Op* shortest = &oldest;
  for (Op& op : issuing_) {
    if (size_of(op) <= Stream::quantum) {
      return &op;
    }
    shortest = size_of(op) < size_of(*shortest) ? &op : shortest;
  }
  shortest_ = size_of(*shortest);
  return shortest != &oldest ? shortest : nullptr;
}

Step Initiator::issue(Op& op) {
  const Transfer& transfer = *op.transfer;
  if (!all_started(transfer) && transfer.segments.incarnation() != stream_.peer_incarnation()) {
    ops_.fail(op, Errc::stale_key);
    return 0;
  }
  if (is_put(transfer) && puts_must_wait()) {
    return std::nullopt;
  }
  const Step started = step(op);
  if (started && all_started(transfer) && (transfer.sent_last || !transfer.awaits_done)) {
    op.stage = Stage::transferring;
    transferring_.push_back(op);
    settle(op);
  }
  return started;
}

bool Initiator::on_tick() {
  forget_failed_puts();  // A mark that was left for 2^31 frames would seem to lie ahead again.
  return std::exchange(started_since_tick_, false);
}

void Initiator::forget_failed_puts() {
  if (failed_puts_end_ && stream_.received_up_to(*failed_puts_end_)) {
    failed_puts_end_.reset();
  }
}

/// No put may start while bytes of an earlier attempt could still land on top of it.
bool Initiator::puts_must_wait() {
  forget_failed_puts();
  return owes_settling_ || settling_ != 0 || failed_puts_end_ ||
         stream_.monitor().writes_may_land();
}

/// Fails the operation, or with "try again" leaves it for the next poll.
Step Initiator::refuse(Op& op, const Error& reason) {
  if (reason.code() != Errc::try_again) {
    ops_.fail(op, reason);
  }
  stream_.poll_again();
  return std::nullopt;
}

Step Initiator::step(Op& op) {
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
  return target_reads ? request(op, wire::Kind::put_from) : send_put(op);
}

/// Whatever a grant does not cover goes in frames, where the target names the reason if it refuses.
const Grants::Grant* Initiator::usable_grant(const LaneState& lane, const Transfer& transfer,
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

Step Initiator::copy(Op& op, const LaneSet::Choice& choice) {
  Transfer& transfer = *op.transfer;
  LaneState& lane = *choice.lane;
  // Without a NIC, this worker makes the copy.
  const std::size_t longest = lane.port.needs_registration ? Stream::slice_size : Stream::quantum;
  const std::size_t most = choice.equals > 1 ? shared_batch : longest;
  // Copies that wait on a silent lane must not hold up the rest, or the transfers behind it.
  const unsigned most_posted = most_posted_copies * choice.equals;
  if (owes_recalled_ || (transfer.posted_copies >= most_posted &&
                         transfer.posted_copies >= most_posted + posted_.stranded(op))) {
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
    const auto there = grant->piece_at(cursor.remote_offset());
    const MutableBytes local = cursor.local(std::min({most - total, here.reach, there.reach}));
    copies[count++] = {local.data(), here.handle.local,
                       grant->import.memory.address + cursor.remote_offset(), there.key,
                       local.size()};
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
    posted_.add(op, lane, total);
  }
  op.reached_peer = transfer.copied = true;
  (is_put(transfer) ? lane.counters.tx_bytes : lane.counters.rx_bytes).add(total);
  cursor.commit(transfer);
  return total;
}

Step Initiator::request(Op& op, wire::Kind kind) {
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

Step Initiator::send_put(Op& op) {
  Transfer& transfer = *op.transfer;
  Cursor cursor(transfer);
  const wire::Data where{static_cast<std::uint64_t>(op.id), cursor.remote_offset(), 0,
                         cursor.segment().key};
  const bool staged = cursor.segment().region->place() && !cursor.local().empty();
  const bool oldest = &op == issuing_.front();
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

Op* Initiator::find(std::uint64_t id) {
  Op* const op = ops_.find(static_cast<OperationId>(id));
  return op != nullptr && (op->stage == Stage::issuing || op->stage == Stage::transferring)
             ? op
             : nullptr;
}

MutableBytes Initiator::place(DataFrame& frame) {
  Op* const op = find(frame.where.id);
  if (op == nullptr || op->lost_memory(stream_.worker().memory())) {
    frame.refusal = Errc::cancelled;
    return {};
  }
  const auto segments = op->transfer->segments.all();
  const wire::Data& where = frame.where;
  if (is_put(*op->transfer) || where.segment >= segments.size() || frame.size == 0 ||
      frame.size > op->transfer->awaited_bytes ||
      !within(where.offset, frame.size, segments[where.segment].local.size())) {
    stream_.listener().protocol_error("bytes came that were not asked for");
    return {};
  }
  const Segment& segment = segments[where.segment];
  return writes_.place(frame, {segment.local.subspan(where.offset, frame.size), segment.region});
}

void Initiator::on_data(const DataFrame& frame) {
  Op* const op = find(frame.where.id);
  DeviceWrite* write = nullptr;
  if (op != nullptr && op->lost_memory(stream_.worker().memory())) {
    ops_.fail(*op, op->loss());
  } else if (op != nullptr && frame.refusal) {
    // With a tombstone, the key was revoked before the bytes could be replayed.
    ops_.fail(*op, frame.refusal == Errc::cancelled ? Errc::bad_key : *frame.refusal);
  } else if (op != nullptr) {
    op->transfer->awaited_bytes -= frame.size;
    if (frame.bounce && !op->error) {
      const Segment& segment = op->transfer->segments.all()[frame.where.segment];
      write =
          devices_.add_write(*op, segment, segment.local.subspan(frame.where.offset, frame.size));
    }
  }
  if (write != nullptr) {
    write->bounce = frame.bounce;
    write->credits = frame.credits;
  } else {
    stream_.release(frame.credits);
  }
}

void Initiator::on_written(const DeviceWrite& write) {
  stream_.release(write.credits);
  Op* const op = write.op;
  if (op == nullptr) {
    return;
  }
  --op->transfer->device_writes;
  if (write.stale) {
    share_again(*op->transfer);
  } else if (write.error) {
    ops_.fail(*op, *write.error);
    return;
  }
  settle(*op);
}

void Initiator::on_done(const wire::Done& done) {
  settling_ -= done.operation == 0 && settling_ != 0 ? 1 : 0;
  Op* const op = find(done.operation);
  if (op == nullptr || op->error) {
    return;
  }
  Transfer& transfer = *op->transfer;
  if (done.verdict == wire::Done::Verdict::failed) {
    // The first copy of a frame that was replayed may have landed in part.
    op->reached_peer = transfer.frames + op->replays > 1 || transfer.copied || done.began != 0;
    ops_.fail(*op, errc_from_wire(done.error));
  } else if (done.verdict == wire::Done::Verdict::resend) {
    transfer.redo_from.emplace(0, 0);
    transfer.frames_only = true;
  } else if (done.verdict == wire::Done::Verdict::stale) {
    share_again(transfer);
  } else if (transfer.sent_last && transfer.awaited_bytes == 0) {
    transfer.awaits_done = false;
    settle(*op);
  } else {
    stream_.listener().protocol_error("a transfer was declared complete too soon");
  }
}

void Initiator::on_grant(const wire::Grant& grant, const wire::Share* share, Bytes pieces) {
  LaneState* const lane = stream_.lanes().find(grant.lane);
  if (lane != nullptr && lane->state != LaneState::State::closing &&
      !grants_.of(*lane).on_grant(grant, share, pieces)) {
    stream_.listener().protocol_error("a key was described that was not asked about");
  }
}

void Initiator::on_recall(pmd::GroupMask groups) {
  grants_.forget(groups);
  owes_recalled_ = true;
}

void Initiator::on_copied(LaneState& lane, std::uint64_t cookie) {
  const PostedCopies::Batch batch = posted_.take(cookie);
  lane.stats.on_arrived(batch.serial, batch.bytes, stream_.worker().loop().now());
  settle(*batch.op);
}

/// Ends the operation, or starts it again, if nothing of it is under way.
void Initiator::settle(Op& op) {
  Transfer& transfer = *op.transfer;
  if (op.stage != Stage::transferring || transfer.posted_copies != 0 ||
      transfer.device_writes != 0 ||
      (op.error ? op.exposed && !readers_.empty() : transfer.awaits_done)) {
    return;
  }
  if (transfer.redo_from && !op.error) {
    std::tie(transfer.segment, transfer.offset) = *std::exchange(transfer.redo_from, std::nullopt);
  } else if (std::exchange(transfer.owes_flush, false) && !op.error) {
    transfer.awaits_done = true;
  } else {
    end(op);
    return;
  }
  transfer.sent_last = false;
  resume(op);
}

void Initiator::end(Op& op) {
  if (const Transfer& transfer = *op.transfer; transfer.segments.touch_devices()) [[unlikely]] {
    devices_.release(op);
    const bool written = !is_put(transfer) && transfer.copied && !op.error;
    if (const Status flushed = written ? devices_.flush(transfer) : Status(); !flushed) {
      op.error = flushed.error().with(Outcome::unknown);
    }
  }
  const std::uint64_t serial = op.serial;
  --transfers_;
  op.exposed = false;
  if (op.transfer->notifies && !op.error) {
    ops_.start_message(op);
  } else {
    ops_.complete(op);
  }
  for (Op* flush = flushes_.front(); flush != nullptr;) {
    Op& current = *std::exchange(flush, flushes_.next(*flush));
    if (current.serial > serial && --current.blockers == 0) {
      ops_.start_message(current);
    }
  }
}

void Initiator::abandon(Op& op) {
  devices_.release(op);
  op.stage = Stage::transferring;
  transferring_.push_back(op);
  if (is_put(*op.transfer) && op.transfer->frames != 0) {
    failed_puts_end_ = stream_.next_number();
    // The target copies these some time after their frames have arrived.
    owes_settling_ = owes_settling_ || op.exposed || op.transfer->segments.reach_peers_device();
  }
  if (op.exposed) {
    for (const auto& lane : stream_.lanes()) {
      readers_.await(*lane);
    }
  }
  if (op.transfer->posted_copies != 0) {
    PollLoop& loop = stream_.worker().loop();
    loop.timers().start(op.timer, loop.now() + stream_.worker().settings().fence_timeout);
  }
  settle(op);
}

void Initiator::fail_lost() {
  // Failing one moves it between the lists, and may end others.
  std::vector<OperationId> lost;
  for (List<Op>* const list : {&transferring_, &issuing_, &held_back_}) {
    for (Op& op : *list) {
      if (op.lost_memory(stream_.worker().memory())) {
        lost.push_back(op.id);
      }
    }
  }
  for (const OperationId id : lost) {
    if (Op* const op = find(static_cast<std::uint64_t>(id))) {
      ops_.fail(*op, op->loss());
    }
  }
}

void Initiator::on_readers_gone() {
  for (Op* next = transferring_.front(); next != nullptr;) {
    if (Op& op = *std::exchange(next, transferring_.next(*next)); op.error) {
      settle(op);
    }
  }
  stream_.schedule();
}

void Initiator::fence(const Op& op) {
  for (const PostedCopies::Batch& batch : posted_.all()) {
    if (batch.op == &op) {
      stream_.monitor().close(*batch.lane, {});
    }
  }
}

Error Initiator::explain(const LaneState& lane, const Error& reason) const {
  const Op* const culprit = reason.code() == Errc::rejected ? posted_.op_at_fault(lane) : nullptr;
  return culprit != nullptr && culprit->transfer->segments.reach_peers_device()
             ? Error(Errc::mapping_failed, std::string(reason.detail()))
             : reason;
}

bool Initiator::on_lane_closed(const LaneState& lane, const Error& reason) {
  bool wrote = false;
  if (has_transfers()) {
    readers_.await(lane);
  }
  // If its buffer is at fault, every other lane would fail too.
  if (Op* const culprit =
          reason.code() == Errc::mapping_failed ? posted_.op_at_fault(lane) : nullptr) {
    ops_.fail(*culprit, reason);
  }
  // Whether the key was revoked, or its mapping is at fault, shows when it is looked up again.
  if (Op* const culprit = reason.code() == Errc::bad_key ? posted_.op_at_fault(lane) : nullptr) {
    culprit->transfer->refused_by_nic = culprit->transfer->segments.reach_peers_device();
  }
  while (const auto cookie = posted_.oldest_on(lane)) {
    const PostedCopies::Batch batch = posted_.take(*cookie);
    Transfer& transfer = *batch.op->transfer;
    wrote = wrote || is_put(transfer);
    if (batch.op->stage == Stage::issuing) {
      std::tie(transfer.segment, transfer.offset) =
          std::min(batch.start, {transfer.segment, transfer.offset});
    } else {
      transfer.redo_from = std::min(batch.start, transfer.redo_from.value_or(batch.start));
      settle(*batch.op);
    }
  }
  if (reason.code() == Errc::bad_key) {
    grants_.forget(~pmd::GroupMask{0});
  }
  return wrote;
}

void Initiator::fail_all(const Error& reason) {
  for (List<Op>* const list : {&transferring_, &issuing_, &held_back_}) {
    while (Op* const op = list->front()) {
      if (op->error) {
        abandon(*op);
      } else {
        ops_.fail(*op, reason);
      }
    }
  }
}

}  // namespace railyard
