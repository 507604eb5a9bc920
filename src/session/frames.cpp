// The session's side of its lane: frames in, and the turn in which frames go out.

#include "session/session_core.hpp"

namespace railyard {
namespace {

// An acknowledgement waits for at most two of these; and it paces the wait for a budget.
constexpr auto short_wait = std::chrono::microseconds(500);

}  // namespace

/// A prediction lasts only until the next service or change of state. So while there is one, the
/// session is open and scheduled, and holds no frames back.
[[gnu::flatten]] void SessionCore::on_frame(Bytes frame, std::size_t tail_size) {
  if (tail_size != 0 || receive_account_->used() != 0 || !link_.accept_predicted(frame)) {
    on_any_frame(frame, tail_size);
    return;
  }
  receiver_.deliver_records(frame.subspan(sizeof(wire::Header)));
  link_.deliver_predicted();
}

[[gnu::noinline]] void SessionCore::on_any_frame(Bytes frame, std::size_t tail_size) {
  host_->counters().other_activity.add();
  schedule();
  Arrival arrival;
  if (const char* const fault = link_.accept(frame, tail_size, arrival)) [[unlikely]] {
    protocol_error(fault);
    return;
  }
  sender_.review();
  if (arrival.kind == wire::Kind::messages && tail_size == 0 && receiving()) [[likely]] {
    receiver_.on_messages(arrival);
  } else {
    on_other_frame(arrival, tail_size);
  }
}

void SessionCore::on_other_frame(const Arrival& arrival, std::size_t tail_size) {
  using enum wire::Kind;
  const wire::Kind kind = arrival.kind;
  if (state_ == State::lingering && kind != wire::Kind::close) {
    return;
  }
  Decoder body(arrival.body());
  bool understood = tail_size == 0;
  if (understood && (kind == ack || on_lifecycle_frame(kind, arrival.body()))) {
    link_.release(arrival.credits);
  } else if (!receiving()) {
    understood = false;
  } else if (kind == put || kind == chunk || kind == get_data) {
    understood = true;
    begin_inflow(arrival, tail_size);
  } else if (understood && kind == offer) {
    receiver_.on_offer(arrival);
  } else if (understood && (kind == get || kind == put_from || kind == look_up)) {
    target_.on_request(arrival);
  } else {
    understood = understood && on_answer(kind, body) && body.ok();
    link_.release(arrival.credits);
  }
  if (!understood) {
    protocol_error("a frame is malformed, or of a kind that is not expected now");
  } else if (receiver_.idle()) {
    link_.set_delivered(link_.expected(), false);
  }
}

bool SessionCore::on_answer(wire::Kind kind, Decoder& body) {
  switch (kind) {
    case wire::Kind::give_back:
      return link_.take_back(body.get<std::uint32_t>());
    case wire::Kind::pull:
      return sender_.on_pull(body.get<std::uint32_t>());
    case wire::Kind::withdrawn:
      receiver_.on_withdrawn(body.get<std::uint32_t>());
      return true;
    case wire::Kind::done:
      initiator_.on_done(body.get<wire::Done>());
      return true;
    case wire::Kind::grant:
      initiator_.on_grant(body.get<wire::Grant>());
      return true;
    case wire::Kind::recall:
      initiator_.on_recall(body.get<pmd::GroupMask>());
      return true;
    case wire::Kind::recalled:
      target_.on_recalled();
      return true;
    default:
      return false;
  }
}

/// Finds where the rest of the inflow belongs, and lets `move` fill as much of that as it can. The
/// place is looked up each time, since its operation may have ended or its key been revoked.
template <class Mover>
void SessionCore::pour(const Mover& move) {
  const wire::Data& where = inflow_.where;
  std::optional<Errc> refusal;
  if (inflow_.kind == wire::Kind::put) {
    const KeyTable::Reader keys(*host_->memory().keys, host_->index());
    if (const auto place = keys.open(where.key, where.offset, inflow_.size, Rights::write)) {
      inflow_.moved += move(place->subspan(inflow_.moved));
    } else {
      refusal = place.error().code();
    }
  } else {
    const auto place = inflow_.kind == wire::Kind::chunk
                           ? receiver_.place_chunk(where, inflow_.size)
                           : initiator_.place_data(where, inflow_.size);
    if (!place) {
      refusal = Errc::cancelled;
    } else if (place->empty()) {
      protocol_error("bytes came that were not asked for");
      return;
    } else {
      inflow_.moved += move(place->subspan(inflow_.moved));
    }
  }
  if (refusal || inflow_.moved == inflow_.size) {
    end_inflow(refusal);
  }
}

void SessionCore::begin_inflow(const Arrival& arrival, std::size_t tail_size) {
  Decoder decoder(arrival.body());
  const auto where = decoder.get<wire::Data>();
  const Bytes bytes = decoder.rest();
  if (!decoder.ok() || (tail_size != 0 && !bytes.empty())) {
    protocol_error("a data frame is malformed");
    return;
  }
  inflow_ = {arrival.kind, arrival.flags, where, arrival.credits, bytes.size() + tail_size, 0,
             true};
  if (tail_size == 0) {
    pour([bytes](MutableBytes place) {
      copy_bytes(place.data(), bytes);
      return bytes.size();
    });
  }
}

void SessionCore::on_tail() {
  host_->counters().other_activity.add();
  if (inflow_.active && receiving()) {
    pour([this](MutableBytes place) { return link_.lane()->receive_tail(place); });
  } else {
    link_.lane()->skip_tail();
  }
}

void SessionCore::end_inflow(std::optional<Errc> refusal) {
  inflow_.active = false;
  schedule();
  if (inflow_.kind == wire::Kind::put) {
    target_.on_put(inflow_.where.id, (inflow_.flags & wire::flag::last) != 0, inflow_.credits,
                   refusal, inflow_.moved != 0);
    return;
  }
  link_.release(inflow_.credits);
  if (inflow_.kind == wire::Kind::chunk) {
    receiver_.on_chunk(inflow_.where, inflow_.size);
  } else {
    initiator_.on_data(inflow_.where, inflow_.size);
  }
}

void SessionCore::on_copied(std::uint64_t cookie) {
  host_->counters().other_activity.add();
  initiator_.on_copied(cookie);
  schedule();
}

void SessionCore::service() {
  // `scheduled_` stays set meanwhile, since all that is asked for before the pump is done by it.
  scheduled_ = true;
  link_.stop_predicting();
  bool again = !receiver_.idle() && receiving() && receiver_.advance();
  if (!ended_.empty()) {
    run_callbacks();
  }
  if (wants_writable_.load(std::memory_order_relaxed) && state_ < State::lingering) {
    offer_writable();
  }
  if (signal_) [[unlikely]] {
    send_signal();
  }
  scheduled_ = false;
  pump();
  if (state_ != State::open || closing_) [[unlikely]] {
    review_state();
    // Another thread may have made the session, and its `join` be in the mailbox still.
    if (state_ == State::ending && link_.lane() == nullptr && self_) {
      retire();
      return;
    }
  }
  acknowledge();
  if (again || !ended_.empty()) {
    schedule();
  }
  if (link_.take_stall() && !scheduled_) {
    host_->stall(*this);
  }
}

/// Answers go first, since the peer waits for them, and bulk transfers last.
void SessionCore::pump() {
  bool again = direct_ && !target_.idle() && target_.pump();
  again = (direct_ && !sender_.idle() && sender_.pump()) || again;
  if (direct_ && !initiator_.idle()) {
    again = initiator_.pump() || again;
    // A transfer that ended at once may have left its notification.
    again = (direct_ && sender_.has_queue() && sender_.pump()) || again;
  }
  if (again) {
    schedule();
  }
}

void SessionCore::acknowledge() {
  if (receiving() && link_.must_ack()) {
    link_.send(wire::Kind::ack);
  }
  link_.flush();
  const bool ack_waits = receiving() && link_.owes_ack() && !link_.must_ack();
  // Room may come from another session, or from another thread, and neither would tell us.
  if (!short_timer_.running() &&
      (ack_waits || receiver_.awaits_budget() || wants_writable_.load(std::memory_order_relaxed))) {
    if (ack_waits) {
      link_.delay_ack();
    }
    host_->loop().timers().start(short_timer_, host_->loop().now() + short_wait);
  }
}

void SessionCore::on_short_timer() {
  link_.end_ack_delay();
  schedule();
}

}  // namespace railyard
