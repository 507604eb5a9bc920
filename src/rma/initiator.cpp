#include "rma/initiator.hpp"

#include "base/errors.hpp"

namespace railyard {
namespace {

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
  started_since_tick_ = true;
  ++transfers_;
  flushes_.on_started();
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

bool Initiator::pump() {
  if (owes_recalled_ && !posted_.has_recalled() && !stream_.monitor().writes_may_land() &&
      stream_.send(wire::Kind::recalled)) {
    owes_recalled_ = false;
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
  if (is_put(transfer) && late_writes_.may_land()) {
    return std::nullopt;
  }
  const Step started = slicer_.step(op, &op == issuing_.front());
  if (started && all_started(transfer) && (transfer.sent_last || !transfer.awaits_done)) {
    op.stage = Stage::transferring;
    transferring_.push_back(op);
    settle(op);
  }
  return started;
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
  const MutableBytes all = segment.local.subspan(where.offset, frame.size);
  return writes_.place(frame, {all.subspan(frame.moved), segment.region});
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
  if (done.operation == 0) {
    late_writes_.on_settled();
  }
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

/// Only the copies that may use those keys delay the answer, and the others go on meanwhile.
void Initiator::on_recall(Decoder& body) {
  auto groups = body.get<pmd::GroupMask>();
  if (groups != 0) {
    grants_.forget(groups);
  }
  while (body.ok() && !body.rest().empty()) {
    const auto key_id = body.get<std::uint64_t>();
    grants_.forget_key(key_id);
    groups |= mask_of(group_of(key_id));
  }
  posted_.recall(groups);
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
  flushes_.on_ended(serial);
}

void Initiator::abandon(Op& op) {
  devices_.release(op);
  op.stage = Stage::transferring;
  transferring_.push_back(op);
  if (is_put(*op.transfer) && op.transfer->frames != 0) {
    late_writes_.on_failed(op);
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
  if (transfers_ != 0) {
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
