// The session's side of its lanes: frames in, and the turn in which frames go out.

#include "base/errors.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// An acknowledgement waits for at most two of these; and it paces the wait for a budget.
constexpr auto short_wait = std::chrono::microseconds(500);

}  // namespace

[[gnu::flatten]] void Path::on_frame(Bytes frame, std::size_t tail_size) {
  session.on_frame(*this, frame, tail_size);
}
void Path::on_tail() { session.on_tail(*this); }
void Path::on_copied(std::uint64_t cookie) { session.on_copied(*this, cookie); }
void Path::on_closed(const Error& reason) { session.on_closed(*this, reason); }

/// Any other frame, and any change of state, closes the short way. So while it is open, the session
/// is too, and holds no frames back.
inline void SessionCore::on_frame(Path& path, Bytes frame, std::size_t tail_size) {
  wire::Header header;
  if (tail_size != 0 || receive_account_->used() != 0 ||
      !link_.take_short_way(path, frame, header)) {
    on_any_frame(path, frame, tail_size);
    return;
  }
  receiver_.deliver_records(frame.subspan(sizeof header));
  if (link_.end_short_way(path, header, frame.size()) || !scheduled_) {
    read_rest_of(path, header);
  }
}

[[gnu::noinline]] void SessionCore::read_rest_of(Path& path, wire::Header header) {
  host_->note_activity();
  schedule();
  if (const char* const fault = link_.take_counts(header)) [[unlikely]] {
    protocol_error(fault);
    return;
  }
  sender_.review();
  path.gauge.on_heard(host_->loop().now());
  link_.feed(header.flags);
  link_.set_delivered(link_.expected(), (header.flags & wire::flag::ack_now) != 0);
}

[[gnu::noinline]] void SessionCore::on_any_frame(Path& path, Bytes frame, std::size_t tail_size) {
  schedule();
  if (!Link::is_intact(path, frame, tail_size)) [[unlikely]] {
    on_damaged_frame(path, frame.size() < path.overhead() ? "a frame is cut short"
                                                          : "a frame failed its checksum");
    return;
  }
  Arrival arrival;
  if (const char* const fault = link_.accept(path, frame, arrival)) [[unlikely]] {
    protocol_error(fault);
    return;
  }
  sender_.review();
  lookout_.on_heard(path, host_->loop().now());
  if (arrival.kind < wire::Kind::fragment) {
    on_signal(path, arrival, tail_size);
    return;
  }
  host_->note_activity();
  link_.on_traffic(path, frame.size() + tail_size);
  if (link_.has(arrival.number)) [[unlikely]] {
    path.counters.duplicate_frames.add();
    link_.ack_now();
  } else if (arrival.kind == wire::Kind::fragment && tail_size == 0) [[unlikely]] {
    on_fragment(path, arrival);
  } else {
    on_new_frame(path, arrival, tail_size);
  }
}

/// Damage on the way costs a lane. Damage that no replay can mend costs the session.
[[gnu::noinline]] void SessionCore::on_damaged_frame(Path& path, const char* what) {
  if (path.durable()) {
    protocol_error(what);
    return;
  }
  path.counters.damaged_frames.add();
  lookout_.close(path, railyard::fail(Errc::protocol, "{} on the way from {}; suspect the link",
                                      what, path.info.peer_nid));
}

void SessionCore::on_signal(Path& path, const Arrival& arrival, std::size_t tail_size) {
  bool understood = tail_size == 0;
  if (understood && arrival.kind == wire::Kind::ack) {
    // Probes and their answers must not keep a worker awake.
    if (arrival.size == 0) {
      host_->note_activity();
    }
    understood = lookout_.on_ack(path, arrival.body());
  } else if (understood && arrival.kind == wire::Kind::probe) {
    understood = lookout_.on_probe(path, arrival.body());
  } else {
    understood = understood && on_lifecycle_frame(arrival.kind, arrival.body());
  }
  if (!understood) {
    protocol_error("a frame is malformed, or of a kind that is not expected now");
  }
}

[[gnu::noinline]] void SessionCore::on_fragment(Path& path, const Arrival& piece) {
  Decoder decoder(piece.body());
  const auto fragment = decoder.get<wire::Fragment>();
  Fragments::Frame* const frame =
      decoder.ok() && wire::is_numbered(fragment.kind)
          ? link_.fragments().add(*host_->blocks(), piece.number, fragment, decoder.rest(),
                                  link_.window_bytes())
          : nullptr;
  if (frame == nullptr) {
    protocol_error("a fragment is malformed, or broke the credit limit");
  } else if (frame->whole()) {
    List<Fragments::Frame>::remove(*frame);
    Arrival whole{frame->bytes.data(), frame->bytes.size(), piece.number, 0,
                  fragment.kind,       piece.flags};
    on_new_frame(path, whole, 0);
    Parcels<Fragments::Frame>::erase(*frame);
  }
}

inline void SessionCore::on_new_frame(Path& path, Arrival& arrival, std::size_t tail_size) {
  if (wire::is_data(arrival.kind)) {
    begin_inflow(path, arrival, tail_size);
  } else if (tail_size == 0) [[likely]] {
    arrival.credits = credits_for(arrival.size);
    sequence(arrival);
  } else {
    protocol_error("a frame is malformed, or of a kind that is not expected now");
  }
}

/// Deals with the frame if it is the next, and then with those that it held up.
void SessionCore::sequence(const Arrival& arrival) {
  if (!link_.charge(arrival.credits)) [[unlikely]] {
    protocol_error("a frame broke the credit limit");
    return;
  }
  if (!link_.fragments().empty()) [[unlikely]] {
    link_.fragments().erase(arrival.number);
  }
  if (arrival.number == link_.expected()) [[likely]] {
    on_next_frame(arrival);
    if (!link_.early().empty()) [[unlikely]] {
      catch_up();
    }
  } else if (link_.early().add(*host_->blocks(), arrival)) {
    link_.ack_now();
  } else {
    abort(Errc::no_memory);
  }
}

[[gnu::noinline]] void SessionCore::catch_up() {
  while (EarlyFrames::Frame* const frame = link_.early().first_if(link_.expected())) {
    // Out of the list first: a handler that closes the session sends an acknowledgement.
    List<EarlyFrames::Frame>::remove(*frame);
    on_next_frame(frame->arrival());
    Parcels<EarlyFrames::Frame>::erase(*frame);
  }
  link_.ack_now();
}

inline void SessionCore::on_next_frame(const Arrival& arrival) {
  link_.advance(arrival);
  if (arrival.kind == wire::Kind::messages && receiving()) [[likely]] {
    receiver_.on_messages(arrival);
  } else if (state_ < State::lingering) {
    on_other_frame(arrival);
  }
}

void SessionCore::on_other_frame(const Arrival& arrival) {
  using enum wire::Kind;
  const wire::Kind kind = arrival.kind;
  Decoder body(arrival.body());
  bool understood = true;
  if (on_lifecycle_frame(kind, arrival.body())) {
    link_.release(arrival.credits);
  } else if (!receiving()) {
    understood = false;
  } else if (wire::is_data(kind)) {
    on_landed(arrival);
  } else if (kind == offer) {
    receiver_.on_offer(arrival);
  } else if (kind == get || kind == put_from || kind == put_shared || kind == look_up) {
    target_.on_request(arrival);
  } else {
    understood = on_answer(kind, body) && body.ok();
    link_.release(arrival.credits);
  }
  if (!understood) {
    protocol_error("a frame is malformed, or of a kind that is not expected now");
  } else if (receiver_.idle() && state_ < State::lingering) {
    link_.set_delivered(link_.expected(), false);
  }
}

bool SessionCore::on_answer(wire::Kind kind, Decoder& body) {
  switch (kind) {
    case wire::Kind::give_back:
      return link_.take_back(body.get<std::uint32_t>());
    case wire::Kind::pull: {
      const auto number = body.get<std::uint32_t>();
      return sender_.on_pull(number, body.rest());
    }
    case wire::Kind::withdrawn:
      receiver_.on_withdrawn(body.get<wire::Withdrawn>());
      return true;
    case wire::Kind::filled:
      receiver_.on_filled(body.get<std::uint32_t>());
      return true;
    case wire::Kind::nack:
      while (body.rest().size() >= sizeof(wire::Nack)) {
        if (!sender_.on_nack(body.get<wire::Nack>())) {
          return false;
        }
      }
      return body.rest().empty();
    case wire::Kind::draining:
      on_peer_draining();
      return true;
    case wire::Kind::wish:
      gpu_lanes_.on_wish(body.get<wire::Wish>());
      return true;
    case wire::Kind::done:
      initiator_.on_done(body.get<wire::Done>());
      return true;
    case wire::Kind::grant: {
      const auto grant = body.get<wire::Grant>();
      const bool shares = !body.rest().empty();
      const auto share = shares ? body.get<wire::Share>() : wire::Share{};
      initiator_.on_grant(grant, shares ? &share : nullptr);
      return true;
    }
    case wire::Kind::recall:
      initiator_.on_recall(body.get<pmd::GroupMask>());
      return true;
    case wire::Kind::recalled:
      target_.on_recalled();
      return true;
    case wire::Kind::fence:
      return lookout_.on_fence(body.get<wire::Fence>());
    case wire::Kind::fenced:
      lookout_.on_fenced(body.get<LaneId>());
      return true;
    default:
      return false;
  }
}

void SessionCore::on_copied(Path& path, std::uint64_t cookie) {
  host_->note_activity();
  initiator_.on_copied(path, cookie);
  schedule();
}

void SessionCore::service() {
  // `scheduled_` stays set meanwhile, since all that is asked for before the pump is done by it.
  scheduled_ = true;
  link_.heed_all_flags();
  if (receiver_.has_nacks() && receiving()) [[unlikely]] {
    receiver_.review_nacks();
  }
  bool again = !receiver_.idle() && receiving() && receiver_.advance();
  if (!held_back_.empty()) [[unlikely]] {
    ask_preconditions();
  }
  if (!deliveries_.idle()) [[unlikely]] {
    deliveries_.pump();
  }
  if (!ended_.empty()) {
    run_callbacks();
  }
  if (wants_writable_.load(std::memory_order_relaxed) && state_ < State::lingering) {
    offer_writable();
  }
  if (signal_) [[unlikely]] {
    send_signal();
  }
  again = pump() || again;
  scheduled_ = false;
  if (state_ != State::open || closing_ || link_.paths().primary() == nullptr ||
      link_.out_of_memory()) [[unlikely]] {
    review_state();
    // Another thread may have made the session, and its `join` be in the mailbox still.
    if (state_ == State::ending && link_.paths().empty() && !initiator_.awaits_readers() && self_) {
      retire();
      return;
    }
  }
  acknowledge();
  // No event tells when a device, or a helper thread, has finished.
  if (std::exchange(polls_again_, false) || !held_back_.empty() || !deliveries_.idle())
      [[unlikely]] {
    host_->note_activity();
    again = true;
  }
  if (again || !ended_.empty()) {
    schedule();
  }
  if (link_.take_stall() && !scheduled_) {
    host_->stall(*this);
  }
}

/// Replays go first, since all else waits behind them; then answers; and bulk transfers last. True
/// if it stopped only to keep the poll short.
bool SessionCore::pump() {
  bool again = link_.replay().has_due() && state_ < State::lingering && link_.resend();
  if (direct_ && lookout_.has_fences_to_send()) [[unlikely]] {
    lookout_.pump();
  }
  if (direct_ && receiver_.has_nacks_to_send()) [[unlikely]] {
    receiver_.send_nacks();
  }
  if (owes_draining_ && direct_) [[unlikely]] {
    owes_draining_ = refuses_calls() && !link_.send(wire::Kind::draining);
  }
  again = (direct_ && !target_.idle() && target_.pump()) || again;
  again = (direct_ && !sender_.idle() && sender_.pump()) || again;
  if (direct_ && !initiator_.idle()) {
    again = initiator_.pump() || again;
    // A transfer that ended at once may have left its notification.
    again = (direct_ && sender_.has_queue() && sender_.pump()) || again;
  }
  return again;
}

void SessionCore::acknowledge() {
  const bool alive = state_ < State::lingering;
  if (alive && lookout_.on_duty()) {
    link_.flush();
    lookout_.watch(host_->loop().now());
  }
  if (alive && link_.must_ack()) {
    link_.send_ack();
  }
  link_.flush();
  const bool ack_waits = alive && link_.owes_ack() && !link_.must_ack();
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
