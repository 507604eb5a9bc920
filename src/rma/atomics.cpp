#include "rma/atomics.hpp"

#include "base/errors.hpp"

namespace railyard {
namespace {

/// Destroys the state in a block, and releases that.
struct AtomicStateDeleter {
  Block* block;

  void operator()(AtomicState* state) const {
    std::destroy_at(state);
    BlockReleaser()(block);
  }
};

/// Words the reasons that only an atomic has.
Error atomic_refusal(Errc code) {
  switch (code) {
    case Errc::access_denied:
      return fail(code, "an atomic needs a key with Rights::read_write; ask its owner for one");
    case Errc::invalid_argument:
      return fail(code,
                  "an atomic's word is not aligned to its size at the peer, or crosses the end of "
                  "a leased page; use another offset");
    case Errc::mapping_failed:
      return fail(code,
                  "an atomic works only on host memory, and the key is to a device's; keep the "
                  "word in a region of the host's");
    default:
      return code;
  }
}

Status check_atomic(const Atomic& atomic) {
  if (atomic.remote == nullptr || atomic.op > AtomicOp::bit_xor ||
      (atomic.size != sizeof(std::uint32_t) && atomic.size != sizeof(std::uint64_t))) {
    return fail(Errc::invalid_argument, "an atomic needs a key, an AtomicOp, and a size of 4 or 8");
  }
  const KeyFields key = fields_of(*atomic.remote);
  if (key.version != KeyFields::current_version) {
    return fail(Errc::bad_key, "the key is empty; decode one that the peer has sent");
  }
  if (key.device || key.rights != Rights::read_write) {
    return atomic_refusal(key.device ? Errc::mapping_failed : Errc::access_denied);
  }
  if (!within(atomic.remote_offset, atomic.size, key.size)) {
    return fail(Errc::out_of_range, "{} bytes at offset {} do not fit in the remote key's {}",
                atomic.size, atomic.remote_offset, key.size);
  }
  return {};
}

}  // namespace

Result<OperationId> Atomics::submit(Operations& ops, const Atomic& atomic, AtomicHandler& on_done,
                                    CallOptions& options,
                                    const std::shared_ptr<AccessToken>& token) {
  if (!ops.admits(Admission::no_calls)) {
    return ops.refusal();
  }
  if (const Status checked = check_atomic(atomic); !checked) {
    return checked.error().with(Outcome::not_delivered);
  }
  Operations::NewOp op = ops.make_or_queue();
  if (!op) {
    return ops.try_again(0);
  }
  BlockPtr block = ops.stream().worker().blocks()->take(sizeof(AtomicState));
  if (!block) {
    return Error(Errc::no_memory, Outcome::not_delivered);
  }
  const KeyFields key = fields_of(*atomic.remote);
  auto* const state = ::new (block->bytes().data()) AtomicState{
      {static_cast<std::uint64_t>(op->id), key.name, atomic.remote_offset, atomic.operand,
       atomic.expected, atomic.op, static_cast<std::uint8_t>(atomic.size)},
      key.incarnation};
  op->atomic = state;
  // An operation is gone when its callback runs, so the callback owns the state if there is one.
  Completion completion;
  if (on_done) {
    state->on_done = std::move(on_done);
    completion = [owned = std::unique_ptr<AtomicState, AtomicStateDeleter>(
                      state, {block.release()})](const Status& status) {
      owned->on_done(status ? Result<std::uint64_t>(owned->old_value) : status.error());
    };
  } else {
    op->copy = std::move(block);
  }
  Result<OperationId> id = ops.submit(std::move(op),
                                      {.on_done = &completion,
                                       .precondition = &options.precondition,
                                       .deadline = options.deadline,
                                       .token = &token},
                                      {});
  if (completion) {
    on_done = std::move(state->on_done);  // It was not accepted.
  }
  return id;
}

void Atomics::start(Op& op) {
  op.stage = Stage::queued;
  queued_.push_back(op);
  flushes_.on_started();
}

void Atomics::pump() {
  while (Op* const first = queued_.front()) {
    if (is_stale(*first)) {
      ops_.fail(*first, Errc::stale_key);
    } else if (late_writes_.may_land() || !send_frame()) {
      return;
    }
  }
}

bool Atomics::send_frame() {
  const std::size_t most =
      std::min(wire::Atomic::most_in_frame, stream_.longest_batch() / sizeof(wire::Atomic));
  std::size_t count = 0;
  for (const Op* op = queued_.front();
       op != nullptr && count < most && !op->held_back() && !is_stale(*op);
       op = queued_.next(*op)) {
    ++count;
  }
  if (count == 0) {
    return false;
  }
  const Stream::Room room = stream_.begin(wire::Kind::atomics, count * sizeof(wire::Atomic));
  if (!room) {
    return false;
  }
  for (std::size_t place = 0; place < count; ++place) {
    Op& op = *queued_.front();
    store(room.body + place * sizeof(wire::Atomic), op.atomic->request);
    op.reached_peer = true;
    op.stage = Stage::called;
    sent_.push_back(op);
  }
  stream_.commit(room, wire::Kind::atomics, count * sizeof(wire::Atomic));
  return true;
}

bool Atomics::on_fetched(Decoder& body) {
  while (body.rest().size() >= sizeof(wire::Fetched)) {
    const auto answer = body.get<wire::Fetched>();
    Op* const op = ops_.find(static_cast<OperationId>(answer.operation));
    if (op == nullptr || op->atomic == nullptr || op->stage != Stage::called) {
      continue;  // It has timed out, or been cancelled.
    }
    if (answer.error != 0) {
      op->reached_peer = false;
      ops_.fail(*op, atomic_refusal(errc_from_wire(answer.error)));
    } else {
      op->atomic->old_value = answer.old_value;
      end(*op);
    }
  }
  return body.rest().empty();
}

void Atomics::abandon(Op& op) {
  if (op.reached_peer) {
    late_writes_.on_failed(op);
  }
  end(op);
}

void Atomics::end(Op& op) {
  const std::uint64_t serial = op.serial;
  ops_.complete(op);
  flushes_.on_ended(serial);
}

void Atomics::fail_all(const Error& reason) {
  for (const List<Op>* const list : {&sent_, &queued_}) {
    while (Op* const op = list->front()) {
      ops_.fail(*op, reason);
    }
  }
}

}  // namespace railyard
