// How operations end, and how the application hears of that and of what arrives.

#include <bit>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

Error error_of_reply(std::uint8_t status, Bytes payload) {
  const Errc code = errc_from_wire(status);
  if (code == Errc::shut_down) {
    return peer_is_draining();
  }
  if (code != Errc::application) {
    return {code, code == Errc::unknown_handler ? Outcome::not_delivered : Outcome::delivered};
  }
  Decoder decoder(payload);
  const auto number = decoder.get<std::uint32_t>();
  const std::string_view text = as_text(decoder.rest()).substr(0, longest_failure_text);
  return Error(code, printable(text), number).with(Outcome::delivered);
}

/// What to tell a caller whose reply has failed. The handler has run, and some codes deny that.
std::uint8_t status_of_lost_reply(Errc reason) {
  const bool denies = reason == Errc::unknown_handler || reason == Errc::shut_down;
  return static_cast<std::uint8_t>(denies ? Errc::no_reply : reason);
}

}  // namespace

Error peer_is_draining() {
  return fail(Errc::closed,
              "the peer is shutting down, and takes no new work; use another, or connect again "
              "when it is back")
      .with(Outcome::not_delivered);
}

void SessionCore::admit(Op& op) {
  host_->ops().admit(op);
  host_->note_activity();
  if (state_ == State::down) {
    // It was in the mailbox while the session ended.
    op.stage = Stage::ended;
    op.error = refusal();
    run_callback(op);
    return;
  }
  op.serial = ++serial_;
  if (op.record.type == wire::RecordType::reply && !calls_.answer(op.call)) [[unlikely]] {
    op.error = Sender::nobody_waits();
    complete(op);
    return;
  }
  if (op.deadline != no_deadline) {
    host_->loop().timers().start(op.timer, op.deadline);
  }
  if (op.precondition) {
    held_back_.push_back(op);
  }
  if (op.transfer) {
    initiator_.start(op);
  } else if (op.record.type == wire::RecordType::barrier && initiator_.has_transfers()) {
    initiator_.start_flush(op);
  } else {
    sender_.enqueue(op);
  }
  schedule();
  if (op.loan && !op.loan->begin()) [[unlikely]] {
    fail(op, op.loss());
  } else if (op.loan && !op.transfer && op.record.size <= small_message_size) {
    op.loan.reset();  // It has a copy of its payload.
  }
}

/// A few in each poll, in turn.
void SessionCore::ask_preconditions() {
  constexpr unsigned most_in_a_poll = 16;
  List<Op, HeldBack> due;
  for (unsigned count = 0; count < most_in_a_poll && !held_back_.empty(); ++count) {
    due.push_back(*held_back_.front());
  }
  while (Op* const op = due.front()) {
    // It is the application's code, and may end its own operation.
    Precondition asked = std::move(op->precondition);
    Status met = Error(Errc::cancelled, "the operation's precondition threw");
    host_->run([&] { met = asked(); });
    if (due.front() != op) {
      continue;
    }
    List<Op, HeldBack>::remove(*op);
    if (met.try_again()) {
      op->precondition = std::move(asked);
      held_back_.push_back(*op);
    } else if (!met) {
      fail(*op, met.error());
    } else if (op->transfer) {
      initiator_.release(*op);
    }
  }
}

void Op::on_timer() {
  if (error) {
    session.initiator().fence(*this);
  } else {
    session.fail(*this, Errc::timed_out);
  }
}

void SessionCore::fail(Op& op, const Error& reason) {
  if (op.error) {
    return;
  }
  op.error = reason.with(op.reached_peer ? Outcome::unknown : Outcome::not_delivered);
  List<Op, HeldBack>::remove(op);
  for (const auto& path : link_.paths()) {
    if (op.exposed && path->gate) {
      path->gate->withdraw(mask_of(lent_buffers_group));
    }
  }
  schedule();
  if (op.stage == Stage::issuing || op.stage == Stage::transferring) {
    initiator_.abandon(op);
    return;
  }
  sender_.abandon(op);
  if (op.record.type == wire::RecordType::call && op.reached_peer) {
    ++abandoned_calls_;
    load_.add(1, Caller::owner);
    send_own(wire::RecordType::cancel, op.call);
  }
  if (op.record.type == wire::RecordType::reply && !op.reached_peer) {
    // Every call gets a reply, if only to say that the real one is not coming.
    send_own(wire::RecordType::reply, op.call, status_of_lost_reply(reason.code()));
  }
  complete(op);
}

/// Queues a record with no payload, which no limit on the application holds back.
void SessionCore::send_own(wire::RecordType type, std::uint64_t call, std::uint8_t status) {
  if (state_ >= State::lingering) {
    return;
  }
  Op& op = host_->ops().make_anyway(*this, Caller::owner);
  op.record = {0, 0, type, status};
  op.call = call;
  load_.add(1, Caller::owner);
  host_->ops().admit(op);
  sender_.enqueue(op);
  schedule();
}

void SessionCore::complete(Op& op) {
  op.stage = Stage::ended;
  op.timer.stop();
  List<Op, OnOffer>::remove(op);
  link_.replay().disown(op);
  if (op.on_done || op.on_reply) {
    ended_.push_back(op);
    schedule();
    return;
  }
  if (op.error && op.record.type == wire::RecordType::message && !op.cancelled) [[unlikely]] {
    sender_.note_missed(
        op.serial,
        railyard::fail(op.error->code(), "an earlier operation failed: {}", op.error->detail())
            .with(Outcome::unknown));
  }
  destroy(op);
}

void SessionCore::destroy(Op& op) {
  link_.replay().disown(op);
  host_->ops().destroy(op, Caller::owner);
  load_.add(-1, Caller::owner);
}

/// The operation goes first, so that its callback finds room for the next.
void SessionCore::run_callback(Op& op) {
  const Completion on_done = std::move(op.on_done);
  const ReplyHandler on_reply = std::move(op.on_reply);
  const Status status = op.error ? Status(*op.error) : Status();
  destroy(op);
  if (on_done) {
    host_->run([&] { on_done(status); });
  } else if (on_reply) {
    host_->run([&] { on_reply(status.error()); });
  }
}

void SessionCore::run_callbacks() {
  // Only those that have ended by now: a callback may start one that ends at once.
  List<Op> due;
  due.take_all(ended_);
  while (Op* const op = due.front()) {
    run_callback(*op);
  }
}

[[gnu::noinline]] void SessionCore::note_unhandled(HandlerId id) {
  link_.inbound().unhandled_messages.add();
  if (const std::uint64_t count = host_->handlers().count_miss(); std::has_single_bit(count)) {
    log(LogLevel::warning,
        "dropped a message from {} for handler {}, which worker {} lacks ({} so far); set it with "
        "on_message",
        info().peer, id, host_->index(), count);
  }
}

bool SessionCore::count_call() {
  if (++open_calls_ > wire::max_open_calls) {
    protocol_error("too many calls are open");
    return false;
  }
  return true;
}

void SessionCore::on_call(HandlerId id, std::uint64_t call, const Message& message) {
  link_.inbound().rx_messages.add();
  if (!count_call()) {
    return;
  }
  calls_.begin_handler(call);
  if (refuses_calls()) [[unlikely]] {
    refuse_call(call, Errc::shut_down);
  } else if (const CallHandler* const handler = host_->handlers().call(id)) {
    host_->run([&] { (*handler)(message, Access::make<Responder>(*this, call)); });
  } else {
    link_.inbound().unhandled_messages.add();
    refuse_call(call, Errc::unknown_handler);
  }
  calls_.end_handler();
}

/// A call from one of the node's own workers may be part of a call that it has accepted.
bool SessionCore::refuses_calls() const {
  return draining_ && peer_incarnation_ != host_->memory().incarnation;
}

/// Once a shutdown closes the sessions, a handler could pass nothing on. But messages may be part
/// of the answer to a call of our own.
[[gnu::noinline]] bool SessionCore::refuses_messages() {
  refuses_messages_ =
      refuses_messages_ || (closing_ == Errc::shut_down && refuses_calls() && !sender_.has_calls());
  return refuses_messages_;
}

/// The caller keeps room for a call until its reply comes, so it gets one now.
void SessionCore::on_cancel(std::uint64_t call) {
  if (calls_.abandon(call)) {
    send_own(wire::RecordType::reply, call, static_cast<std::uint8_t>(Errc::cancelled));
  }
}

bool SessionCore::on_reply(std::uint64_t call, std::uint8_t status, const Message& message) {
  link_.inbound().rx_messages.add();
  return status == 0 ? end_call(call, message)
                     : end_call(call, error_of_reply(status, message.payload()));
}

void SessionCore::on_tombstone(wire::RecordType type, std::uint64_t call, Errc reason) {
  if (type == wire::RecordType::reply) {
    end_call(call,
             Error(reason == Errc::mapping_failed ? reason : Errc::no_reply, Outcome::delivered));
  } else if (type == wire::RecordType::call && count_call()) {
    send_own(wire::RecordType::reply, call, static_cast<std::uint8_t>(Errc::cancelled));
  }
}

bool SessionCore::end_call(std::uint64_t call, const Result<Message>& result) {
  Op* const op = host_->ops().find(static_cast<OperationId>(call), *this);
  if (op != nullptr && op->on_reply && op->reached_peer) {
    const ReplyHandler on_reply = std::move(op->on_reply);
    destroy(*op);
    host_->run([&] { on_reply(result); });
    return true;
  }
  if (abandoned_calls_ != 0) {
    --abandoned_calls_;
    load_.add(-1, Caller::owner);
  } else {
    protocol_error("a reply answers no call");
  }
  return false;
}

void SessionCore::offer_writable() {
  // At half the depth, so that the application has room for more than one.
  if (has_room((host_->settings().queue_depth + 1) / 2) &&
      send_account_->has_room(wanted_bytes_.load(std::memory_order_relaxed))) {
    wants_writable_ = false;
    announce(SessionEvent::writable);
  }
}

void SessionCore::announce(SessionEvent event) {
  if (const SessionHandler* const handler = host_->handlers().session()) {
    host_->run([&] { (*handler)(self_, event); });
  }
}

}  // namespace railyard
