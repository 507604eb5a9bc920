#include "session/datapath.hpp"

namespace railyard {

void Datapath::start(Op& op) {
  if (op.transfer) {
    rma().initiator.start(op);
  } else if (op.atomic != nullptr) {
    rma().atomics.start(op);
  } else if (op.record.type == wire::RecordType::barrier && has_transfers()) {
    rma_->flushes.hold(op);
  } else {
    sender_.start(op);
  }
}

void Datapath::abandon(Op& op) {
  if (op.stage == Stage::issuing || op.stage == Stage::transferring) {
    rma_->initiator.abandon(op);
  } else if (op.atomic != nullptr && op.stage != Stage::submitted) {
    rma_->atomics.abandon(op);
  } else {
    sender_.abandon(op);
  }
}

void Datapath::kick() {
  // Behind a queue, the next service does it for less.
  if (stream_.may_send() && !sender_.has_backlog()) {
    std::ignore = pump();  // A service is due already, and does the rest.
    stream_.flush();
  }
}

void Datapath::fail_lost_transfers() {
  ops_.fail_lost_waiting();
  if (rma_) {
    rma_->initiator.fail_lost();
  }
}

MutableBytes Datapath::place(DataFrame& frame, const KeyTable::Reader& keys) {
  if (frame.kind == wire::Kind::chunk) {
    const MutableBytes all = receiver_.place(frame);
    return all.empty() ? all : all.subspan(frame.moved);
  }
  return frame.kind == wire::Kind::put ? rma().target.place(frame, keys)
                                       : rma().initiator.place(frame);
}

void Datapath::on_copied(LaneState& lane, std::uint64_t cookie) {
  host_->note_activity();
  rma_->initiator.on_copied(lane, cookie);
  stream_.schedule();
}

bool Datapath::route(const Arrival& frame) {
  using enum wire::Kind;
  if (frame.kind == offer) {
    receiver_.on_offer(frame);
  } else if (frame.kind == chunk) {
    receiver_.on_chunk(static_cast<const DataFrame&>(frame));
  } else if (frame.kind == put) {
    rma().target.on_put(static_cast<const DataFrame&>(frame));
  } else if (frame.kind == get_data) {
    rma().initiator.on_data(static_cast<const DataFrame&>(frame));
  } else if (frame.kind == get || frame.kind == put_from || frame.kind == put_shared ||
             frame.kind == look_up) {
    rma().target.on_request(frame);
  } else if (frame.kind == atomics) {
    return rma().atomic_target.on_atomics(frame);
  } else {
    Decoder body(frame.body);
    stream_.release(frame.credits);
    return on_answer(frame.kind, body) && body.ok();
  }
  return true;
}

bool Datapath::on_answer(wire::Kind kind, Decoder& body) {
  switch (kind) {
    case wire::Kind::give_back:
      return stream_.on_give_back(body.get<std::uint32_t>());
    case wire::Kind::fence:
      return stream_.monitor().on_fence(body.get<wire::Fence>());
    case wire::Kind::fenced:
      stream_.monitor().on_fenced(body.get<LaneId>());
      return true;
    case wire::Kind::pull: {
      const auto number = body.get<std::uint32_t>();
      return sender_.offers().on_pull(number, body.rest());
    }
    case wire::Kind::withdrawn:
      receiver_.on_withdrawn(body.get<wire::Withdrawn>());
      return true;
    case wire::Kind::filled:
      receiver_.on_filled(body.get<std::uint32_t>());
      return true;
    case wire::Kind::nack:
      while (body.rest().size() >= sizeof(wire::Nack) && sender_.on_nack(body.get<wire::Nack>())) {
        if (body.rest().empty()) {
          return true;
        }
      }
      return false;
    case wire::Kind::draining:
      ops_.restrict_to(Admission::no_calls);
      return true;
    case wire::Kind::tag_pause:
      return sender_.on_tag_pause(body.get<std::uint32_t>() != 0);
    case wire::Kind::tag_paused:
      return tag_inbox_.on_paused();
    case wire::Kind::tag_ask:
      return tag_inbox_.on_ask(body);
    case wire::Kind::tag_permit:
      return sender_.tags().on_permit(body);
    case wire::Kind::lane_request:
      rma().initiator.gpu_lanes().on_request(body.get<wire::LaneRequest>());
      return true;
    case wire::Kind::done:
      rma().initiator.on_done(body.get<wire::Done>());
      return true;
    case wire::Kind::fetched:
      return rma().atomics.on_fetched(body);
    case wire::Kind::extents:
      return rma().grants.on_extents(body);
    case wire::Kind::grant:
      return rma().grants.on_grant(body);
    case wire::Kind::recall:
      rma().initiator.on_recall(body);
      return true;
    case wire::Kind::recalled:
      rma().exports.on_recalled();
      return true;
    default:
      return false;
  }
}

bool Datapath::serve() {
  const bool again = receiver_.has_work() && stream_.is_open() && receiver_.advance();
  if (rma_ && !rma_->writes.idle()) [[unlikely]] {
    rma_->writes.pump();
    stream_.poll_again();  // No event tells when a device has finished.
  }
  if (ops_.has_work()) {
    ops_.ask_preconditions();
    ops_.run_callbacks();
    ops_.start_waiting();
  }
  if (tag_inbox_.has_fetches_to_start()) [[unlikely]] {
    tag_inbox_.start_fetches();
  }
  if (ops_.owes_writable() && !stream_.is_closed() && ops_.take_writable()) [[unlikely]] {
    announce(SessionEvent::writable);
  }
  if (TagOutbox& tags = sender_.tags();
      tags.owes_writable() && !stream_.is_closed() && tags.take_writable()) [[unlikely]] {
    announce(SessionEvent::writable);
  }
  return again;
}

/// Replays go first, since all else waits behind them; then answers; and bulk transfers last.
bool Datapath::pump() {
  bool again = stream_.ring().has_due() && !stream_.is_closed() && stream_.resend();
  if (!stream_.may_send()) [[unlikely]] {
    return again;
  }
  if (stream_.monitor().has_fences_to_send()) [[unlikely]] {
    stream_.monitor().pump();
  }
  if (dispatcher_.nacks().has_unsent()) [[unlikely]] {
    dispatcher_.nacks().pump();
  }
  if (has_tag_frames()) [[unlikely]] {
    tag_inbox_.pump();
    sender_.tags().pump();
  }
  if (rma_ && !(rma_->idle() && rma_->writes.idle())) {
    return pump_rma() || again;
  }
  return (sender_.has_work() && sender_.pump()) || again;
}

[[gnu::noinline]] bool Datapath::pump_rma() {
  rma_->exports.pump();
  rma_->atomic_target.pump();
  rma_->late_writes.pump();
  rma_->atomics.pump();
  bool again = !rma_->target.idle() && rma_->target.pump();
  again = (stream_.may_send() && sender_.has_work() && sender_.pump()) || again;
  if (stream_.may_send() && !rma_->initiator.idle()) {
    again = rma_->initiator.pump() || again;
    // A transfer that ended at once may have left its notification.
    again = (stream_.may_send() && sender_.has_queue() && sender_.pump()) || again;
  }
  if (!rma_->writes.idle()) {
    stream_.poll_again();
  }
  return again;
}

[[gnu::noinline]] void Datapath::announce(SessionEvent event) {
  if (const SessionHandler* const handler = host_->handlers().session()) {
    host_->run([&] { (*handler)(self_, event); });
  }
}

bool Datapath::is_busy() const {
  return !sender_.idle() || ops_.has_waiting() || has_transfers() || calls_.owes_replies() ||
         tag_inbox_.has_fetches_to_start() || dispatcher_.nacks().has_unsent() ||
         stream_.has_undelivered_messages();
}

bool Datapath::quiet() const {
  return !is_busy() && receiver_.idle() && (!rma_ || rma_->idle()) && stream_.all_delivered() &&
         !stream_.monitor().has_fences_to_send() && !has_tag_frames();
}

void Datapath::clear(const Error& reason) {
  stream_.clear();
  receiver_.clear();
  if (rma_) {
    rma_->writes.clear();
    rma_->target.clear();
    rma_->atomic_target.clear();
    rma_->initiator.fail_all(reason);
    rma_->atomics.fail_all(reason);
  }
  sender_.fail_all(reason);
  ops_.fail_all_waiting(reason);
  tag_inbox_.clear();
  ops_.shut();
}

}  // namespace railyard
