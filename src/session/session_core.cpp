#include "session/session_core.hpp"

#include "base/access.hpp"
#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "discovery/peer_activity.hpp"

namespace railyard {
namespace {

// Time for a last frame to leave before the lanes are fenced. Nothing waits for the peer's worker.
constexpr auto linger_time = std::chrono::milliseconds(100);
constexpr std::size_t longest_reason = 1024;
// Nothing acknowledges a goodbye. If all are lost, the peer learns of the end but not of its
// reason.
constexpr unsigned goodbyes_under_loss = 6;
// Ticks fall on so many instants in their period, so that idle sessions wake a worker seldom.
constexpr int instants_per_tick = 16;

}  // namespace

SessionRef SessionCore::create(std::shared_ptr<SessionHost> host, Role role, std::string peer,
                               Bytes greeting) {
  return SessionRef(*new SessionCore(std::move(host), role, std::move(peer), greeting));
}

SessionCore::SessionCore(std::shared_ptr<SessionHost> host, Role role, std::string peer,
                         Bytes greeting)
    : Datapath(std::move(host), role == Role::connector),
      greeting_(greeting.begin(), greeting.end()) {
  SessionInfo known;
  known.peer = std::move(peer);
  info_ = std::make_shared<SessionInfo>(std::move(known));
}

void SessionCore::add_handle() {
  add_reference();
  handles_.fetch_add(1, std::memory_order_relaxed);
}

void SessionCore::drop_handle() {
  if (handles_.fetch_sub(1, std::memory_order_acq_rel) == 1 && stream_.is_connector()) {
    close(after(host_->settings().close_timeout));
  }
  drop_reference();
}

SessionInfo SessionCore::info() const {
  const std::lock_guard lock(mutex_);
  return *info_;
}

void SessionCore::join() {
  self_ = Access::make<Session>(*this);
  --handles_;  // Ours must not keep the session open.
  host_->join(*this);
  stream_.schedule();
  if (host_->draining()) {
    abort(Errc::shut_down);
  } else if (host_->refuses_calls()) {
    begin_drain();
  }
}

void SessionCore::attach(LaneBinding binding) {
  if (state_ >= State::lingering) {
    return;
  }
  const bool first = state_ == State::connecting;
  const bool peer_restarted = first && binding.peer_restarted;
  if (first) {
    activity_ = binding.activity;
    become(State::greeting,
           stream_.is_connector() ? std::optional(wire::Kind::hello) : std::nullopt);
  }
  stream_.add(std::move(binding));
  start_ticking();
  if (peer_restarted) {
    announce(SessionEvent::restarted);
  }
}

void SessionCore::configure_lane(LaneId id, LaneConfig config) {
  if (LaneState* const lane = stream_.lanes().find(id);
      lane != nullptr && state_ < State::lingering) {
    stream_.monitor().configure(*lane, std::move(config));
  }
}

void SessionCore::check_lanes(bool peer_asked) {
  // A peer that asks is being polled, so its probes need no ration.
  for (const auto& lane : stream_.lanes()) {
    lane->probes.unheard_probes = peer_asked ? 0 : lane->probes.unheard_probes;
  }
  stream_.monitor().probe_all();
  stream_.schedule();
}

void SessionCore::on_lane_answered(LaneId lane) {
  host_->control().on_answer(SessionRef(*this), lane);
}

void SessionCore::on_lane_stalled(LaneId lane, Duration silence) {
  host_->control().on_stalled(SessionRef(*this), lane, silence);
}

void SessionCore::on_silent(Duration silence) {
  host_->control().on_silent(SessionRef(*this), silence);
}

void SessionCore::on_bulk() { host_->control().on_bulk(SessionRef(*this)); }

void SessionCore::on_lane_busy(LaneId lane) { host_->control().on_busy(SessionRef(*this), lane); }

void SessionCore::request_lanes(const Gpus& gpus) {
  host_->control().serve_gpus(SessionRef(*this), gpus);
}

void SessionCore::on_lanes_changed() {
  const LaneState* const primary = stream_.lanes().primary();
  asked_for_lanes_ =
      asked_for_lanes_ && std::ranges::none_of(stream_.lanes(), [](const auto& lane) {
        return lane->usable() && lane->state == LaneState::State::working;
      });
  if (primary != nullptr && info_ != primary->info) {
    const std::lock_guard lock(mutex_);
    info_ = primary->info;
  }
}

void SessionCore::become(State state, std::optional<wire::Kind> signal) {
  state_ = state;
  signal_ = signal;
  if (state >= State::open) {
    stream_.set_phase(state == State::open ? Stream::Phase::open : Stream::Phase::closed);
  }
  stream_.set_may_send(state == State::open && !signal);
  if (state >= State::lingering) {
    tick_timer_.stop();
    set_awaits_peer(false);
  }
  stream_.schedule();
}

[[gnu::noinline]] void SessionCore::send_signal() {
  if (signal_ &&
      stream_.send(*signal_, signal_ == wire::Kind::hello ? Bytes(greeting_) : Bytes())) {
    signal_.reset();
    greeting_ = {};
    stream_.set_may_send(state_ == State::open);
  }
  if (owes_draining_ && stream_.may_send()) {
    owes_draining_ = dispatcher_.refuses_calls() && !stream_.send(wire::Kind::draining);
  }
}

[[gnu::flatten]] void SessionCore::service() {
  stream_.set_scheduled(true);  // The pump does all that is asked for before it.
  stream_.read_unread_header();
  bool again = serve();
  if (signal_ || owes_draining_) [[unlikely]] {
    send_signal();
  }
  again = pump() || again;
  stream_.set_scheduled(false);
  if ((state_ != State::open || closing_ || stream_.lanes().primary() == nullptr) &&
      !review_state()) [[unlikely]] {
    return;
  }
  stream_.acknowledge();
  // Room may come from another session, or from another thread, and neither would tell us.
  if (receiver_.awaits_budget() || ops_.owes_writable() || ops_.has_waiting() ||
      sender_.tags().owes_writable()) [[unlikely]] {
    stream_.serve_soon();
  }
  if (stream_.take_poll_again() || again || ops_.has_work()) {
    stream_.schedule();
  }
  if (stream_.take_stall()) [[unlikely]] {
    stream_.schedule_after_work();
  }
}

void SessionCore::on_frame(const Arrival& frame) {
  const wire::Kind greeting = stream_.is_connector() ? wire::Kind::welcome : wire::Kind::hello;
  if (frame.kind == wire::Kind::close) {
    on_goodbye(frame.body);
    return;
  }
  if (frame.kind == greeting && state_ == State::greeting) {
    stream_.release(frame.credits);
    on_greeting(frame.body);
  } else if (!stream_.is_open() || !route(frame)) {
    protocol_error("a frame is malformed, or of a kind that is not expected now");
  }
  if (receiver_.idle() && !stream_.is_closed()) {
    stream_.set_delivered(stream_.expected());
  }
}

void SessionCore::on_goodbye(Bytes body) {
  Decoder decoder(body);
  const Errc code = errc_from_wire(decoder.get<wire::Close>().error);
  peer_knows_end_ = true;
  sender_.on_goodbye();
  abort(fail(code, "{} {}", info().peer,
             printable(as_text(decoder.take(std::min(decoder.rest().size(), longest_reason))))));
}

void SessionCore::on_greeting(Bytes greeting) {
  Status verdict;
  const AcceptHandler* const accept = host_->handlers().accept();
  if (host_->excess_events != 0 && !stream_.is_connector()) {
    verdict = Error(Errc::rejected, "its completion queue is full; connect again later");
  } else if (accept != nullptr && !stream_.is_connector()) {
    verdict = Error(Errc::rejected, "its accept handler threw");
    host_->run([&] { verdict = (*accept)(self_, greeting); });
  }
  if (!verdict) {
    say_goodbye(fail(Errc::rejected, "rejected the session: {}", verdict.error().detail()));
    return;
  }
  become(State::open, stream_.is_connector() ? std::nullopt : std::optional(wire::Kind::welcome));
  was_up_ = true;
  announce(SessionEvent::up);
}

void SessionCore::start_ticking() {
  quiet_for_ = {};
  if (!tick_timer_.running()) {
    schedule_tick();
  }
}

void SessionCore::schedule_tick() {
  const Duration tick = host_->settings().tick;
  const Deadline due = host_->loop().now() + tick;
  host_->loop().timers().start(tick_timer_,
                               due - due.time_since_epoch() % (tick / instants_per_tick));
}

void SessionCore::set_awaits_peer(bool awaits) {
  if (std::exchange(awaits_peer_, awaits) == awaits) {
    return;
  }
  if (awaits) {
    activity_->begin_wait();
  } else {
    activity_->end_wait();
  }
}

void SessionCore::on_tick() {
  const SessionSettings& settings = host_->settings();
  if (stream_.lanes().empty() && !asked_for_lanes_) {
    set_awaits_peer(awaits_match());
    if (awaits_peer_) {
      schedule_tick();
    } else {
      tag_inbox_.go_dormant();
    }
    return;
  }
  schedule_tick();
  set_awaits_peer(state_ == State::greeting || !quiet() || stream_.monitor().writes_may_land() ||
                  (rma_ && rma_->exports.awaits_answer()) || awaits_match());
  // The request may have been lost, or have crossed the connector's decision to park.
  if (asked_for_lanes_ && stream_.lanes().primary() == nullptr) {
    host_->control().reopen(SessionRef(*this));
  }
  const std::uint32_t news = stream_.expected() + stream_.ack_mark();
  const bool heard = std::exchange(heard_at_tick_, news) != news;
  const bool sent = std::exchange(frames_at_tick_, stream_.next_number()) != stream_.next_number();
  if (heard) {
    activity_->note_frames();
  }
  const bool in_use = (rma_ && rma_->initiator.on_tick()) || heard || sent || signal_ || !quiet();
  stream_.release_ring();
  stream_.monitor().on_tick(in_use, heard);
  if (in_use || asked_for_lanes_ || !stream_.may_send() || closing_) {
    quiet_for_ = {};
    return;
  }
  quiet_for_ += settings.tick;
  if (stream_.is_connector() && settings.idle_timeout != Duration{} &&
      quiet_for_ > settings.idle_timeout) {
    quiet_for_ = {};
    host_->control().park(SessionRef(*this));
  } else {
    calls_.trim();
    stream_.give_back_credits();
    stream_.flush();
  }
}

void SessionCore::close(Deadline deadline) {
  if (ops_.restrict_to(Admission::replies) != Admission::none) {
    // Even the worker posts this, since what other threads have submitted may be in the mailbox.
    host_->loop().mailbox().post(
        [self = SessionRef(*this), deadline] { self->begin_close(deadline, Errc::closed); });
  }
}

void SessionCore::begin_drain() {
  dispatcher_.refuse_calls();
  owes_draining_ = true;
  stream_.schedule();
}

void SessionCore::begin_close(Deadline deadline, Errc reason) {
  if (state_ >= State::lingering || verdict_) {
    return;
  }
  ops_.restrict_to(Admission::replies);
  closing_ = closing_.value_or(reason);
  if (closing_ == Errc::shut_down) {
    dispatcher_.refuse_messages();
  }
  close_deadline_ = std::min(close_deadline_, deadline);
  host_->loop().timers().start(close_timer_, close_deadline_);
  stream_.schedule();
}

[[gnu::noinline]] bool SessionCore::review_state() {
  const bool alive = state_ < State::lingering && !verdict_;
  if (alive && closing_ && !unfinished()) {
    on_close_timer();
  } else if (alive && state_ != State::connecting && stream_.lanes().primary() == nullptr &&
             (signal_ || !quiet()) && !std::exchange(asked_for_lanes_, true)) {
    host_->control().reopen(SessionRef(*this));
    start_ticking();
  } else if (alive && state_ != State::connecting && !tag_inbox_.is_dormant()) {
    start_ticking();
  }
  // Another thread may have made the session, and its `join` be in the mailbox still.
  const bool over = state_ == State::ending && stream_.lanes().empty() && self_ &&
                    (!rma_ || rma_->initiator.readers().empty());
  if (over) {
    retire();
  }
  return !over;
}

void SessionCore::on_close_timer() {
  if (state_ >= State::lingering || verdict_) {
    abort(verdict_.value_or(Errc::closed));
    return;
  }
  set_reason(*closing_);
  if (stream_.lanes().empty()) {
    abort(*closing_);
  } else {
    say_goodbye({Errc::closed, closing_ == Errc::shut_down
                                   ? "has shut down; connect again when it is back"
                                   : "closed the session; connect again"});
  }
}

/// The peer puts our address in front of the reason's text.
void SessionCore::say_goodbye(const Error& reason) {
  Encoder body;
  body.put(wire::Close{static_cast<std::uint32_t>(reason.code())})
      .append(as_bytes(reason.detail().substr(0, longest_reason)));
  bool said = false;
  for (const auto& lane : stream_.lanes()) {
    const bool open =
        lane->state != LaneState::State::unheard && lane->state != LaneState::State::closing;
    for (unsigned left = lane->congestion ? goodbyes_under_loss : 1;
         open && left != 0 && stream_.signal(*lane, wire::Kind::close, body.bytes()); --left) {
      said = true;
      peer_knows_end_ = peer_knows_end_ || (!lane->keeps_frames && !lane->drain);
    }
  }
  stream_.flush();
  // Errors never wait, and only a fence ends an operation that has lent its buffer.
  if (!said || (was_up_ && has_operations())) {
    abort(reason);
    return;
  }
  set_reason(reason);
  become(State::lingering);
  host_->loop().timers().start(close_timer_, host_->loop().now() + linger_time);
}

void SessionCore::set_reason(const Error& reason) {
  if (ops_.set_reason(reason) && unfinished()) {
    host_->note_cut_short();
  }
}

void SessionCore::abort(const Error& reason) {
  if (state_ >= State::ending) {
    return;
  }
  set_reason(reason);
  become(State::ending);
  close_timer_.stop();
  for (const auto& lane : stream_.lanes()) {
    lane->close({});
  }
  stream_.elect_primary();
}

void SessionCore::protocol_error(const char* what) {
  if (state_ >= State::ending) {
    return;
  }
  stream_.inbound().protocol_errors.add();
  const Error error =
      fail(Errc::protocol, "ended the session with {}: {}; suspect the link or the peer's memory",
           info().peer, what);
  log(LogLevel::warning, "{}", error.detail());
  set_reason(error);
  say_goodbye(fail(Errc::protocol, "ended the session: {}", what));
  abort(error);
}

void SessionCore::on_peer_gone(const Error& reason) {
  peer_knows_end_ = true;
  if (stream_.lanes().empty() || state_ >= State::lingering) {
    abort(reason);
  } else if (!verdict_) {
    // Timers come after ports. If this worker was busy, the peer's last frames are still unread.
    verdict_ = reason;
    host_->loop().timers().start(close_timer_, host_->loop().now());
  }
}

void SessionCore::on_lane_closed(LaneState& lane, const Error& cause) {
  const Error reason = rma_ ? rma_->initiator.explain(lane, cause) : cause;
  const bool corrupt = reason.code() == Errc::protocol;
  lane.counters.protocol_errors.add(corrupt ? 1 : 0);
  const bool was_in_use =
      lane.state == LaneState::State::working || lane.state == LaneState::State::suspect;
  if (state_ == State::lingering || (lane.durable() && was_in_use && !lane.has_offered_end())) {
    lane.state = LaneState::State::closing;
    abort(fail(corrupt ? Errc::protocol : Errc::peer_lost,
               "lost {}: {}; check that it is running, and connect again", info().peer,
               reason.detail()));
  }
  const bool abandoned_writes = rma_ && rma_->initiator.on_lane_closed(lane, reason);
  // A peer that died in the middle of a read will never say that it has finished.
  if (const Status why = status();
      rma_ && !why &&
      (why.error().code() == Errc::peer_lost || why.error().code() == Errc::peer_restarted)) {
    rma_->initiator.readers().disown();
  }
  if (state_ < State::lingering) {
    stream_.monitor().on_closed(lane, reason, abandoned_writes);
    host_->control().on_closed(SessionRef(*this), lane.id, lane.failure);
  }
  if (rma_) {
    rma_->grants.remove(lane);
  }
  stream_.remove(lane);
  if (rma_ && stream_.lanes().empty()) {
    rma_->exports.on_all_fenced();
  }
  stream_.schedule();
}

void SessionCore::retire() {
  clear(ops_.refusal());
  state_ = State::down;
  stream_.set_scheduled(true);  // A retired session must never be scheduled again.
  host_->leave(*this);
  close_timer_.stop();

  ops_.run_callbacks();
  host_->receives().run_callbacks();
  if (was_up_ || stream_.is_connector()) {
    announce(SessionEvent::down);
  }
  user_data_.reset();
  host_->control().forget(SessionRef(*this), !peer_knows_end_);
  ++handles_;
  self_ = {};  // May destroy this.
}

}  // namespace railyard
