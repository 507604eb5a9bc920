// How operations end, and how the application hears of that and of what arrives.

#include <bit>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

Error error_of_reply(std::uint8_t status, Bytes payload) {
  const Errc code = errc_from_wire(status);
  if (code != Errc::application) {
    return {code, code == Errc::unknown_handler ? Outcome::not_delivered : Outcome::delivered};
  }
  Decoder decoder(payload);
  const auto number = decoder.get<std::uint32_t>();
  const std::string_view text = as_text(decoder.rest()).substr(0, longest_failure_text);
  return Error(code, printable(text), number).with(Outcome::delivered);
}

}  // namespace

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
  }
  if (op.record.type == wire::RecordType::reply && !op.reached_peer && state_ < State::lingering) {
    // Every call gets a reply, if only to say that the real one is not coming.
    Op& stand_in = host_->ops().make_anyway(*this, Caller::owner);
    stand_in.record = {0, 0, wire::RecordType::reply, static_cast<std::uint8_t>(reason.code())};
    stand_in.call = op.call;
    load_.add(1, Caller::owner);
    admit(stand_in);
  }
  complete(op);
}

void SessionCore::complete(Op& op) {
  op.stage = Stage::ended;
  op.timer.stop();
  List<Op, OnOffer>::remove(op);
  link_.replay().disown(op);
  if (op.on_done || op.on_reply) {
    ended_.push_back(op);
    schedule();
  } else {
    destroy(op);
  }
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
  if (const CallHandler* const handler = host_->handlers().call(id)) {
    host_->run([&] { (*handler)(message, Responder(*this, call)); });
  } else {
    link_.inbound().unhandled_messages.add();
    refuse_call(call, Errc::unknown_handler);
  }
}

void SessionCore::on_reply(std::uint64_t call, std::uint8_t status, const Message& message) {
  link_.inbound().rx_messages.add();
  if (status == 0) {
    end_call(call, message);
  } else {
    end_call(call, error_of_reply(status, message.payload()));
  }
}

void SessionCore::on_tombstone(wire::RecordType type, std::uint64_t call, Errc reason) {
  if (type == wire::RecordType::reply) {
    end_call(call,
             Error(reason == Errc::mapping_failed ? reason : Errc::no_reply, Outcome::delivered));
  } else if (type == wire::RecordType::call && count_call()) {
    refuse_call(call, Errc::cancelled);
  }
}

void SessionCore::end_call(std::uint64_t call, const Result<Message>& result) {
  Op* const op = host_->ops().find(static_cast<OperationId>(call), *this);
  if (op != nullptr && op->on_reply && op->reached_peer) {
    const ReplyHandler on_reply = std::move(op->on_reply);
    destroy(*op);
    host_->run([&] { on_reply(result); });
  } else if (abandoned_calls_ != 0) {
    --abandoned_calls_;
    load_.add(-1, Caller::owner);
  } else {
    protocol_error("a reply answers no call");
  }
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
