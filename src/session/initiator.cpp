#include "session/initiator.hpp"

#include <array>

#include "base/errors.hpp"
#include "session/cursor.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// Below this, a copy through a frame is quicker than a system call at the target.
constexpr std::size_t shortest_read_by_target = 32 * kib;
// Keeps the NIC busy, and keeps short the wait of an operation that is cancelled.
constexpr unsigned most_posted_copies = 4;
// Of a transfer that several lanes share.
constexpr std::size_t shared_batch = 256 * kib;
constexpr std::size_t larger_than_caches = 32 * mib;

bool all_started(const Transfer& transfer) {
  return transfer.segment == transfer.segments.all().size();
}

}  // namespace

void Initiator::start(Op& op) {
  started_since_tick_ = true;
  op.stage = Stage::issuing;
  (op.held_back() ? held_back_ : issuing_).push_back(op);
  ++transfers_;
}

void Initiator::start_flush(Op& op) {
  op.blockers = transfers_;
  op.stage = Stage::blocked;
  flushes_.push_back(op);
}

bool Initiator::pump() {
  if (owes_recalled_ && posted_copies_ == 0 && !session_.lookout().writes_may_land() &&
      link_.send(wire::Kind::recalled)) {
    owes_recalled_ = false;
  }
  // It is answered in turn, after all that the target has received has been copied.
  if (owes_settling_ && link_.send(wire::Kind::get, bytes_of(wire::Request{}), wire::flag::last)) {
    owes_settling_ = false;
    ++settling_;
  }
  std::size_t moved = 0;
  while (Op* const op = issuing_.front()) {
    if (moved >= Link::turn_size) {
      return true;
    }
    const Transfer& transfer = *op->transfer;
    if (!all_started(transfer) && transfer.segments.incarnation() != session_.peer_incarnation()) {
      session_.fail(*op, Errc::stale_key);
      continue;
    }
    const Step started = must_wait(transfer) ? std::nullopt : step(*op);
    if (!started) {
      break;
    }
    moved += std::max(*started, wire::credit_size);
    if (all_started(transfer) && (transfer.sent_last || !transfer.awaits_done)) {
      op->stage = Stage::transferring;
      transferring_.push_back(*op);
      settle(*op);
    }
  }
  return false;
}

bool Initiator::on_tick() {
  forget_failed_puts();  // A mark that was left for 2^31 frames would seem to lie ahead again.
  return std::exchange(started_since_tick_, false);
}

void Initiator::forget_failed_puts() {
  if (failed_puts_end_ && link_.received_up_to(*failed_puts_end_)) {
    failed_puts_end_.reset();
  }
}

/// No put may start while bytes of an earlier attempt could still land on top of it.
bool Initiator::must_wait(const Transfer& transfer) {
  forget_failed_puts();
  if (is_put(transfer) && (owes_settling_ || settling_ != 0)) {
    return true;
  }
  return is_put(transfer) && (failed_puts_end_ || session_.lookout().writes_may_land());
}

Initiator::Step Initiator::step(Op& op) {
  const MemoryDomain& memory = session_.host().memory();
  const KeyTable::Reader keys(*memory.keys, session_.host().index());
  return op.lost_memory(memory) ? refuse(op, op.loss()) : step(op, keys);
}

Initiator::Step Initiator::step(Op& op, const KeyTable::Reader& keys) {
  const Transfer& transfer = *op.transfer;
  if (all_started(transfer)) {
    // If earlier slices went in frames and the last did not, the target has yet to hear the end.
    return transfer.awaits_done ? request(op, wire::Kind::get) : 0;
  }
  const Cursor cursor(transfer);
  const Segment& segment = cursor.segment();
  const Placement buffers = placement_of(segment, link_.paths());
  const Paths::Choice choice =
      link_.paths().for_slice(std::min(transfer.segments.total_bytes(), shared_batch), buffers);
  if (choice.path == nullptr) {
    return std::nullopt;
  }
  const bool devices = transfer.segments.touch_devices() && !segment.local.empty();
  if (devices && !transfer.frames_only) [[unlikely]] {
    Path& path = *choice.path;
    if (path.outlet->capabilities().same_host && segment.region->place() && segment.peer_device &&
        segment.region->place().use->mode != GpuMemory::staged) {
      return is_put(transfer) ? put_shared(op, path, keys) : get_shared(op, path);
    }
    const Status ready = session_.gpu_lanes().should_wait(buffers.gpus, path)
                             ? Error(Errc::try_again)
                             : path.prepare(*segment.region);
    if (!ready) {
      return refuse(op, ready.error());
    }
  }
  bool unknown = false;
  if (usable_grant(*choice.path, transfer, segment, unknown) != nullptr) {
    return transfer.refused_by_nic ? refuse(op, Errc::mapping_failed) : copy(op, choice);
  }
  if (unknown) {
    ask_for_grants(*choice.path, cursor);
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
                            session_.lend(op, cursor.local()).has_value();
  return target_reads ? request(op, wire::Kind::put_from) : send_put(op);
}

/// For a whole batch, so that a list with a key for each range does not take a round trip for each.
void Initiator::ask_for_grants(Path& path, const Cursor& cursor) {
  // Until the lane has answered, the peer's worker may not know it.
  if (path.state != Path::State::working ||
      !path.grants.ask(cursor.segment().key, path.id, link_)) {
    return;
  }
  for (const Segment& next : cursor.ahead(pmd::max_copies - 1)) {
    path.grants.ask(next.key, path.id, link_);
  }
}

/// Whatever a grant does not cover goes in frames, where the target names the reason if it refuses.
const Grants::Grant* Initiator::usable_grant(const Path& path, const Transfer& transfer,
                                             const Segment& segment, bool& unknown) {
  const pmd::Capabilities& lane = path.outlet->capabilities();
  const bool worth_writing =
      transfer.segments.total_bytes() >= lane.shortest_write || transfer.segments.touch_devices();
  const bool offered = is_put(transfer) ? lane.writes && worth_writing : lane.reads;
  if (transfer.frames_only || segment.local.empty() || !offered ||
      !path.handle_of(*segment.region)) {
    return nullptr;
  }
  const Grants::Grant* const grant =
      path.state == Path::State::working ? path.grants.find(segment.key) : nullptr;
  unknown = grant == nullptr;
  const bool usable = grant != nullptr && grant->key == segment.key &&
                      allows(static_cast<Rights>(grant->import.memory.rights),
                             is_put(transfer) ? Rights::write : Rights::read) &&
                      within(segment.remote_offset, segment.local.size(), grant->size);
  return usable ? grant : nullptr;
}

Initiator::Step Initiator::copy(Op& op, const Paths::Choice& choice) {
  Transfer& transfer = *op.transfer;
  Path& path = *choice.path;
  // Without a NIC, this worker makes the copy.
  const std::size_t longest = path.port.needs_registration ? Link::slice_size : Link::turn_size;
  const std::size_t most = choice.equals > 1 ? shared_batch : longest;
  if (owes_recalled_ || transfer.posted_copies >= most_posted_copies * choice.equals) {
    return std::nullopt;
  }
  std::array<pmd::Copy, pmd::max_copies> copies;
  std::size_t count = 0;
  std::size_t total = 0;
  pmd::GroupMask groups = 0;
  Cursor cursor(transfer);
  const Placement buffers = placement_of(cursor.segment(), link_.paths());
  for (bool unknown = false; !cursor.at_end() && count < copies.size() && total < most;) {
    const Grants::Grant* const grant = usable_grant(path, transfer, cursor.segment(), unknown);
    if (grant == nullptr ||
        (count != 0 && placement_of(cursor.segment(), link_.paths()) != buffers)) {
      break;
    }
    const MutableBytes local = cursor.local(most - total);
    const pmd::RemoteMemory& remote = grant->import.memory;
    copies[count++] = {local.data(), path.handle_of(*cursor.segment().region)->local,
                       remote.address + cursor.remote_offset(), remote.key, local.size()};
    transfer.owes_flush = transfer.owes_flush || (grant->needs_flush && is_put(transfer));
    groups |= mask_of(group_of(grant->key.id));
    total += local.size();
    cursor.advance(local.size());
  }

  if (count > 1 && transfer.segments.total_bytes() >= larger_than_caches) {
    path.lane->expect_cold_pages();
  }
  const std::span batch(copies.data(), count);
  const std::size_t cookie = free_place();
  const pmd::CopyState state =
      is_put(transfer) ? path.lane->write(batch, cookie) : path.lane->read(batch, cookie);
  if (state == pmd::CopyState::busy) {
    link_.note_stall(path);
    return std::nullopt;
  }
  if (state == pmd::CopyState::refused) {
    transfer.frames_only = true;
    path.grants.forget(groups);
    return total;
  }
  if (state == pmd::CopyState::posted) {
    if (op.loan) {
      op.loan->share_with(path.gate);
    }
    free_places_.pop_back();
    posted_[cookie] = {
        &op, &path, {transfer.segment, transfer.offset}, total, path.gauge.on_sent(total)};
    ++transfer.posted_copies;
    ++path.posted_copies;
    ++posted_copies_;
  }
  op.reached_peer = transfer.copied = true;
  (is_put(transfer) ? path.counters.tx_bytes : path.counters.rx_bytes).add(total);
  cursor.commit(transfer);
  return total;
}

std::size_t Initiator::free_place() {
  if (free_places_.empty()) {
    free_places_.push_back(posted_.size());
    posted_.emplace_back();
  }
  return free_places_.back();
}

Initiator::Posted Initiator::take(std::size_t cookie) {
  const Posted batch = std::exchange(posted_[cookie], {});
  free_places_.push_back(cookie);
  --batch.op->transfer->posted_copies;
  --batch.path->posted_copies;
  --posted_copies_;
  return batch;
}

Initiator::Step Initiator::request(Op& op, wire::Kind kind) {
  const unsigned credits = link_.spendable(kind);
  constexpr std::size_t longest = sizeof(wire::Request) + pmd::max_copies * sizeof(wire::Piece);
  static_assert(longest <= wire::credit_size);
  Transfer& transfer = *op.transfer;
  Cursor cursor(transfer);
  const std::size_t pieces =
      std::min(transfer.segments.all().size() - cursor.index(), pmd::max_copies);
  std::byte* const body = link_.begin(kind, sizeof(wire::Request) + pieces * sizeof(wire::Piece));
  if (body == nullptr) {
    return std::nullopt;
  }
  const Path& path = *link_.paths().primary();
  store(body, wire::Request{static_cast<std::uint64_t>(op.id), path.id});
  std::size_t size = sizeof(wire::Request);
  std::size_t total = 0;
  const std::size_t most = std::min(Link::slice_size, credits * wire::requested_bytes_per_credit);
  for (std::size_t count = 0; count < pieces && total < most; ++count) {
    if (count != 0 && transfer.segments.touch_devices() && cursor.changes_memory()) {
      break;  // The next may have a better way.
    }
    const MutableBytes local = cursor.local(most - total);
    wire::Piece piece{cursor.segment().key, cursor.remote_offset(), local.size(), cursor.index(),
                      cursor.offset()};
    if (kind == wire::Kind::put_from) {
      // If the lane has just stopped lending, the target cannot read this, and asks for a resend.
      const auto source = session_.lend(op, local).value_or(pmd::RemoteMemory{});
      if (count == 0 || cursor.changes_memory()) {
        cursor.segment().region->loan().share_with(path.gate);
      }
      piece.place = source.key;
      piece.place_offset = source.address;
    }
    store(body + size, piece);
    size += sizeof piece;
    total += local.size();
    cursor.advance(local.size());
  }
  link_.spend(wire::surcharge(total));
  link_.commit(kind, size, cursor.at_end() ? wire::flag::last : 0);
  transfer.awaited_bytes += kind == wire::Kind::get ? total : 0;
  path.counters.tx_bytes.add(kind == wire::Kind::put_from ? total : 0);
  cursor.commit(transfer);
  note_frame(op, cursor.at_end());
  return total;
}

Initiator::Step Initiator::send_put(Op& op) {
  Transfer& transfer = *op.transfer;
  Cursor cursor(transfer);
  const wire::Data where{static_cast<std::uint64_t>(op.id), cursor.remote_offset(), 0,
                         cursor.segment().key};
  const bool staged = cursor.segment().region->place() && !cursor.local().empty();
  Result<Source> source = staged ? stage(op, cursor) : Source{cursor.local()};
  if (!source) {
    return refuse(op, source.error());
  }
  source->op = &op;
  const bool last = cursor.index() + 1 == transfer.segments.all().size() &&
                    source->bytes.size() == cursor.local().size();
  const Step sent =
      link_.send_data(wire::Kind::put, where, std::move(*source),
                      placement_of(cursor.segment(), link_.paths()), last ? wire::flag::last : 0);
  if (sent && staged) {
    ahead_->consume(*sent);
  }
  if (sent) {
    cursor.advance(*sent);
    cursor.commit(transfer);
    note_frame(op, cursor.at_end());
  }
  return sent;
}

Op* Initiator::find(std::uint64_t id) {
  Op* const op = session_.host().ops().find(static_cast<OperationId>(id), session_);
  return op != nullptr && (op->stage == Stage::issuing || op->stage == Stage::transferring)
             ? op
             : nullptr;
}

std::optional<KeyRange> Initiator::place_data(const wire::Data& where, std::size_t size) {
  Op* const op = find(where.id);
  if (op == nullptr || op->lost_memory(session_.host().memory())) {
    return std::nullopt;
  }
  const auto segments = op->transfer->segments.all();
  const bool fits = !is_put(*op->transfer) && where.segment < segments.size() &&
                    size <= op->transfer->awaited_bytes &&
                    within(where.offset, size, segments[where.segment].local.size());
  return fits ? KeyRange{segments[where.segment].local.subspan(where.offset, size),
                         segments[where.segment].region}
              : KeyRange{};
}

void Initiator::on_data(const Landing& landing, unsigned credits) {
  Op* const op = find(landing.where.id);
  if (op != nullptr && op->lost_memory(session_.host().memory())) {
    session_.fail(*op, op->loss());
  } else if (op != nullptr && landing.refusal) {
    // With a tombstone, the key was revoked before the bytes could be replayed.
    session_.fail(*op, landing.refusal == Errc::cancelled ? Errc::bad_key : *landing.refusal);
  } else if (op != nullptr) {
    op->transfer->awaited_bytes -= landing.size;
    if (landing.delivery != nullptr && !op->error) {
      const Segment& segment = op->transfer->segments.all()[landing.where.segment];
      landing.delivery->credits = credits;
      deliver(*op, segment, segment.local.data() + landing.where.offset, *landing.delivery);
      return;
    }
  }
  if (landing.delivery != nullptr) {
    session_.deliveries().drop(*landing.delivery);
  }
  link_.release(credits);
}

void Initiator::on_done(const wire::Done& done) {
  settling_ -= done.operation == 0 && settling_ != 0 ? 1 : 0;
  Op* const op = find(done.operation);
  if (op == nullptr || op->error) {
    return;
  }
  Transfer& transfer = *op->transfer;
  if (done.verdict == wire::Done::Verdict::failed) {
    op->reached_peer = transfer.frames > 1 || transfer.copied || done.began != 0;
    session_.fail(*op, errc_from_wire(done.error));
  } else if (done.verdict == wire::Done::Verdict::resend) {
    transfer.redo_from.emplace(0, 0);
    transfer.frames_only = true;
  } else if (done.verdict == wire::Done::Verdict::stale) {
    share_again(transfer);
  } else if (transfer.sent_last && transfer.awaited_bytes == 0) {
    transfer.awaits_done = false;
    settle(*op);
  } else {
    session_.protocol_error("a transfer was declared complete too soon");
  }
}

void Initiator::on_grant(const wire::Grant& grant, const wire::Share* share) {
  Path* const path = link_.paths().find(grant.lane);
  if (path != nullptr && path->state != Path::State::closing &&
      !path->grants.on_grant(grant, share, *path->lane)) {
    session_.protocol_error("a key was described that was not asked about");
  }
}

void Initiator::on_recall(pmd::GroupMask groups) {
  for (const auto& path : link_.paths()) {
    path->grants.forget(groups);
  }
  owes_recalled_ = true;
}

void Initiator::on_copied(Path& path, std::uint64_t cookie) {
  const Posted batch = take(cookie);
  path.gauge.on_arrived(batch.serial, batch.bytes, session_.host().loop().now());
  settle(*batch.op);
}

/// Ends the operation, or starts it again, if nothing of it is under way.
void Initiator::settle(Op& op) {
  Transfer& transfer = *op.transfer;
  if (op.stage != Stage::transferring || transfer.posted_copies != 0 || transfer.deliveries != 0 ||
      (op.error ? op.exposed && awaits_readers() : transfer.awaits_done)) {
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
  op.stage = Stage::issuing;
  issuing_.push_back(op);
}

void Initiator::end(Op& op) {
  if (const Transfer& transfer = *op.transfer; transfer.segments.touch_devices()) [[unlikely]] {
    leave_devices(op);
    const bool written = !is_put(transfer) && transfer.copied && !op.error;
    if (const Status flushed = written ? flush_devices(transfer) : Status(); !flushed) {
      op.error = flushed.error().with(Outcome::unknown);
    }
  }
  const std::uint64_t serial = op.serial;
  --transfers_;
  op.exposed = false;
  if (op.transfer->notifies && !op.error) {
    session_.sender().enqueue(op);
  } else {
    session_.complete(op);
  }
  for (Op* flush = flushes_.front(); flush != nullptr;) {
    Op& current = *std::exchange(flush, flushes_.next(*flush));
    if (current.serial > serial && --current.blockers == 0) {
      session_.sender().enqueue(current);
    }
  }
}

void Initiator::abandon(Op& op) {
  leave_devices(op);
  op.stage = Stage::transferring;
  transferring_.push_back(op);
  if (is_put(*op.transfer) && op.transfer->frames != 0) {
    failed_puts_end_ = link_.next_number();
    // The target copies these some time after their frames have arrived.
    owes_settling_ = owes_settling_ || op.exposed || op.transfer->segments.reach_peers_device();
  }
  if (op.exposed) {
    for (const auto& path : link_.paths()) {
      await_reader(*path);
    }
  }
  if (op.transfer->posted_copies != 0) {
    PollLoop& loop = session_.host().loop();
    loop.timers().start(op.timer, loop.now() + session_.host().settings().fence_timeout);
  }
  settle(op);
}

void Initiator::fail_lost() {
  // Failing one moves it between the lists, and may end others.
  std::vector<OperationId> lost;
  for (List<Op>* const list : {&transferring_, &issuing_, &held_back_}) {
    for (Op* op = list->front(); op != nullptr; op = list->next(*op)) {
      if (op->lost_memory(session_.host().memory())) {
        lost.push_back(op->id);
      }
    }
  }
  for (const OperationId id : lost) {
    if (Op* const op = find(static_cast<std::uint64_t>(id))) {
      session_.fail(*op, op->loss());
    }
  }
}

/// The peer copies a put straight into its region, so a source that changed under it would stay
/// there.
void Initiator::await_reader(const Path& path) {
  if (!path.gate || !path.gate->is_being_read() ||
      std::ranges::find(readers_, path.gate) != readers_.end()) {
    return;
  }
  PollLoop& loop = session_.host().loop();
  readers_.push_back(path.gate);
  readers_due_ = loop.now() + session_.host().settings().fence_timeout;
  loop.timers().start(reader_timer_, loop.now() + pmd::read_review_interval);
}

void Initiator::review_readers() {
  PollLoop& loop = session_.host().loop();
  std::erase_if(readers_, [](const auto& gate) { return !gate->is_being_read(); });
  if (readers_.empty() || loop.now() >= readers_due_) {
    disown_readers();
  } else {
    loop.timers().start(reader_timer_,
                        std::min(readers_due_, loop.now() + pmd::read_review_interval));
  }
}

void Initiator::disown_readers() {
  for (const auto& gate : std::exchange(readers_, {})) {
    gate->disown_read();
  }
  reader_timer_.stop();
  for (Op* next = transferring_.front(); next != nullptr;) {
    if (Op& op = *std::exchange(next, transferring_.next(*next)); op.error) {
      settle(op);
    }
  }
  session_.schedule();
}

void Initiator::fence(const Op& op) {
  for (const Posted& batch : posted_) {
    if (batch.op == &op) {
      session_.lookout().close(
          *batch.path,
          fail(Errc::timed_out,
               "a failed transfer to {} did not end within fence-timeout; check the link",
               batch.path->info.peer_nid));
    }
  }
}

Op* Initiator::op_at_fault(const Path& path) const {
  if (const auto cookie = path.lane->batch_at_fault()) {
    return posted_[*cookie].op;
  }
  Op* oldest = nullptr;
  std::uint32_t oldest_serial = path.gauge.serial() + 1;
  for (const Posted& batch : posted_) {
    if (batch.path == &path && wire::before(batch.serial, oldest_serial)) {
      oldest = batch.op;
      oldest_serial = batch.serial;
    }
  }
  return oldest;
}

Error Initiator::explain(const Path& path, const Error& reason) const {
  const Op* const culprit = reason.code() == Errc::rejected ? op_at_fault(path) : nullptr;
  return culprit != nullptr && culprit->transfer->segments.reach_peers_device()
             ? Error(Errc::mapping_failed, std::string(reason.detail()))
             : reason;
}

bool Initiator::on_lane_closed(const Path& path, const Error& reason) {
  bool wrote = false;
  if (has_transfers()) {
    await_reader(path);
  }
  // If its buffer is at fault, every other lane would fail too.
  if (Op* const culprit = reason.code() == Errc::mapping_failed ? op_at_fault(path) : nullptr) {
    session_.fail(*culprit, reason);
  }
  // Whether the key was revoked, or its mapping is at fault, shows when it is looked up again.
  if (Op* const culprit = reason.code() == Errc::bad_key ? op_at_fault(path) : nullptr) {
    culprit->transfer->refused_by_nic = culprit->transfer->segments.reach_peers_device();
  }
  for (std::size_t cookie = 0; cookie < posted_.size(); ++cookie) {
    if (posted_[cookie].path != &path) {
      continue;
    }
    const Posted batch = take(cookie);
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
    for (const auto& other : link_.paths()) {
      other->grants.forget(~pmd::GroupMask{0});
    }
  }
  return wrote;
}

void Initiator::fail_all(const Error& reason) {
  for (List<Op>* const list : {&transferring_, &issuing_, &held_back_}) {
    while (Op* const op = list->front()) {
      if (op->error) {
        abandon(*op);
      } else {
        session_.fail(*op, reason);
      }
    }
  }
}

}  // namespace railyard
