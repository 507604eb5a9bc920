// How a session comes up, sleeps through idleness, and goes down.

#include "base/errors.hpp"
#include "base/text.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// Time for a last frame to leave before its lane is fenced. Nothing waits for the peer's worker.
constexpr auto linger_time = std::chrono::milliseconds(100);
constexpr std::size_t longest_reason = 1024;

}  // namespace

SessionRef::SessionRef(SessionCore& core) noexcept : core_(&core) { core.add_reference(); }

SessionRef::~SessionRef() {
  if (core_ != nullptr) {
    core_->drop_reference();
  }
}

SessionRef SessionCore::create(std::shared_ptr<SessionHost> host, Role role, std::string peer,
                               Bytes greeting) {
  return SessionRef(*new SessionCore(std::move(host), role, std::move(peer), greeting));
}

SessionCore::SessionCore(std::shared_ptr<SessionHost> host, Role role, std::string peer,
                         Bytes greeting)
    : host_(std::move(host)),
      link_(host_->settings(), host_->credit_pool()),
      receive_account_(std::make_shared<Account>(host_->blocks(), host_->blocks()->receiving)),
      send_account_(std::make_shared<Account>(host_->blocks(), host_->blocks()->sending)),
      role_(role),
      greeting_(greeting.begin(), greeting.end()) {
  info_.peer = std::move(peer);
}

void SessionCore::drop_reference() {
  if (references_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
    delete this;
  }
}

void SessionCore::add_handle() {
  add_reference();
  handles_.fetch_add(1, std::memory_order_relaxed);
}

void SessionCore::drop_handle() {
  if (handles_.fetch_sub(1, std::memory_order_acq_rel) == 1 && role_ == Role::connector) {
    close(after(host_->settings().close_timeout));
  }
  drop_reference();
}

Status SessionCore::status() const {
  const std::lock_guard lock(mutex_);
  return reason_ ? Status(*reason_) : Status();
}

SessionInfo SessionCore::info() const {
  const std::lock_guard lock(mutex_);
  return info_;
}

void SessionCore::join() {
  self_ = Session(*this);
  --handles_;  // Ours must not keep the session open.
  host_->join(*this);
  schedule();
  if (host_->draining()) {
    abort(Errc::shut_down);
  }
}

void SessionCore::attach(LaneBinding binding) {
  if (state_ == State::parking) {
    next_binding_ = std::make_unique<LaneBinding>(std::move(binding));
    link_.lane()->close();
    return;
  }
  if (state_ != State::connecting && state_ != State::dormant) {
    return;
  }
  binding_ = std::move(binding);
  pmd::Lane& lane = binding_.port.port->attach(std::move(binding_.lane), *this);
  link_.open(lane, *binding_.port.traffic, binding_.checksums);
  gate_ = lane.gate();
  peer_max_message_size_ = binding_.peer_max_message_size;
  host_->counters().lanes.add();
  {
    const std::lock_guard lock(mutex_);
    info_ = binding_.info;
  }
  become(State::greeting,
         role_ == Role::connector ? std::optional(wire::Kind::hello) : std::nullopt);
  if (binding_.peer_restarted) {
    announce(SessionEvent::restarted);
  }
}

void SessionCore::become(State state, std::optional<wire::Kind> signal) {
  state_ = state;
  signal_ = signal;
  link_.stop_predicting();
  direct_ = state == State::open && !signal;
  if (state == State::open) {
    quiet_for_ = {};
    host_->loop().timers().start(tick_timer_, host_->loop().now() + host_->settings().tick);
  } else {
    tick_timer_.stop();
  }
  schedule();
}

void SessionCore::send_signal() {
  if (link_.send(*signal_, signal_ == wire::Kind::hello ? Bytes(greeting_) : Bytes())) {
    signal_.reset();
    greeting_ = {};
    direct_ = state_ == State::open;
  }
}

bool SessionCore::on_lifecycle_frame(wire::Kind kind, Bytes body) {
  const bool connector = role_ == Role::connector;
  if (kind == wire::Kind::close) {
    Decoder decoder(body);
    const Errc code = errc_from_wire(decoder.get<wire::Close>().error);
    peer_knows_end_ = true;
    abort(railyard::fail(
        code, "{} {}", info().peer,
        printable(as_text(decoder.take(std::min(decoder.rest().size(), longest_reason))))));
  } else if (kind == wire::Kind::hello && !connector && state_ == State::greeting) {
    on_hello(body);
  } else if (kind == wire::Kind::welcome && connector && state_ == State::greeting) {
    become(State::open);
    if (!std::exchange(was_up_, true)) {
      announce(SessionEvent::up);
    }
  } else if (kind == wire::Kind::park && !connector && state_ == State::open && !signal_) {
    parked_ = quiet() && !closing_;
    become(parked_ ? State::parking : State::open, parked_ ? wire::Kind::parked : wire::Kind::stay);
  } else if (kind == wire::Kind::stay && connector && state_ == State::parking) {
    become(State::open);
  } else if (kind == wire::Kind::parked && connector && state_ == State::parking) {
    parked_ = true;
    link_.lane()->close();
  } else {
    return false;
  }
  return true;
}

void SessionCore::on_hello(Bytes greeting) {
  const AcceptHandler* const accept = was_up_ ? nullptr : host_->handlers().accept();
  Status verdict;
  if (accept != nullptr) {
    verdict = Error(Errc::rejected, "its accept handler threw");
    host_->run([&] { verdict = (*accept)(self_, greeting); });
  }
  if (!verdict) {
    say_goodbye(
        railyard::fail(Errc::rejected, "rejected the session: {}", verdict.error().detail()));
    return;
  }
  become(State::open, wire::Kind::welcome);
  if (!std::exchange(was_up_, true)) {
    announce(SessionEvent::up);
  }
}

/// Whether anything that this side has accepted has yet to end.
bool SessionCore::unfinished() const {
  return !sender_.idle() || initiator_.has_transfers() || open_calls_ != 0 ||
         link_.has_undelivered_messages();
}

bool SessionCore::quiet() const {
  return !unfinished() && receiver_.idle() && initiator_.idle() && target_.idle() &&
         !inflow_.active && link_.all_delivered();
}

void SessionCore::on_tick() {
  const SessionSettings& settings = host_->settings();
  host_->loop().timers().start(tick_timer_, host_->loop().now() + settings.tick);
  if (std::exchange(heard_at_tick_, link_.expected()) != link_.expected()) {
    binding_.heard->store(true, std::memory_order_relaxed);
    quiet_for_ = {};
  }
  if (std::exchange(frames_at_tick_, link_.next_number()) != link_.next_number() || !quiet() ||
      !direct_ || closing_) {
    quiet_for_ = {};
    return;
  }
  quiet_for_ += settings.tick;
  if (role_ == Role::connector && settings.idle_timeout != Duration{} &&
      quiet_for_ > settings.idle_timeout) {
    become(State::parking, wire::Kind::park);
  } else {
    link_.give_back_credits();
    link_.flush();
  }
}

void SessionCore::close(Deadline deadline) {
  Admission expected = Admission::all;
  admission_.compare_exchange_strong(expected, Admission::replies);
  if (expected != Admission::none) {
    on_worker([deadline](SessionCore& self) { self.begin_close(deadline, Errc::closed); });
  }
}

void SessionCore::begin_close(Deadline deadline, Errc reason) {
  if (state_ >= State::lingering) {
    return;
  }
  admission_ = Admission::replies;
  closing_ = closing_.value_or(reason);
  close_deadline_ = std::min(close_deadline_, deadline);
  host_->loop().timers().start(close_timer_, close_deadline_);
  schedule();
}

void SessionCore::review_state() {
  if (closing_ && state_ < State::lingering && !unfinished()) {
    on_close_timer();
  } else if (state_ == State::dormant && (std::exchange(wanted_, false) || !quiet())) {
    become(State::connecting);
    host_->control().reopen(SessionRef(*this));
  }
}

void SessionCore::wake() {
  wanted_ = state_ == State::parking || state_ == State::dormant;
  schedule();
}

void SessionCore::on_close_timer() {
  if (state_ >= State::lingering) {
    abort(Errc::closed);
    return;
  }

  set_reason(*closing_);
  if (link_.lane() == nullptr || parked_) {
    abort(*closing_);
  } else {
    say_goodbye({Errc::closed, closing_ == Errc::shut_down
                                   ? "has shut down; connect again when it is back"
                                   : "closed the session; connect again"});
  }
}

/// The text follows our address in the peer's error.
void SessionCore::say_goodbye(const Error& reason) {
  Encoder body;
  body.put(wire::Close{static_cast<std::uint32_t>(reason.code())})
      .append(as_bytes(reason.detail().substr(0, longest_reason)));
  peer_knows_end_ = link_.send(wire::Kind::close, body.bytes());
  link_.flush();
  // Errors never wait, and only a fence ends an operation that has lent its buffer.
  if (!peer_knows_end_ || (was_up_ && (!sender_.idle() || initiator_.has_transfers()))) {
    abort(reason);
    return;
  }
  set_reason(reason);
  become(State::lingering);
  host_->loop().timers().start(close_timer_, after(linger_time));
}

void SessionCore::set_reason(const Error& reason) {
  const std::lock_guard lock(mutex_);
  if (!reason_) {
    reason_ = reason;
    if (unfinished()) {
      host_->note_cut_short();
    }
  }
  admission_ = Admission::none;
}

void SessionCore::abort(const Error& reason) {
  if (state_ >= State::ending) {
    return;
  }
  set_reason(reason);
  become(State::ending);
  close_timer_.stop();
  if (link_.lane() != nullptr) {
    link_.lane()->close();
  }
}

void SessionCore::protocol_error(const char* what) {
  if (state_ >= State::ending) {
    return;
  }
  host_->counters().protocol_errors.add();
  const Error error = railyard::fail(
      Errc::protocol, "ended the session with {}: {}; suspect the link or the peer's memory",
      info().peer, what);
  log(LogLevel::warning, "{}", error.detail());
  set_reason(error);
  say_goodbye(railyard::fail(Errc::protocol, "ended the session: {}", what));
  abort(error);
}

void SessionCore::on_peer_gone(const Error& reason) {
  peer_knows_end_ = true;
  abort(reason);
}

void SessionCore::on_closed(const Error& reason) {
  host_->counters().lanes.subtract();
  link_.close();
  gate_.reset();
  binding_.port = {};
  inflow_.active = false;
  receiver_.clear();
  initiator_.on_lane_closed();
  target_.on_lane_closed();
  if (state_ == State::parking && std::exchange(parked_, false)) {
    become(State::dormant);
    if (const auto next = std::move(next_binding_)) {
      attach(std::move(*next));
    }
    return;
  }
  const bool corrupt = reason.code() == Errc::protocol;
  host_->counters().protocol_errors.add(corrupt ? 1 : 0);
  abort(railyard::fail(corrupt ? Errc::protocol : Errc::peer_lost,
                       "lost {}: {}; check that it is running, and connect again", info().peer,
                       reason.detail()));
  schedule();
}

void SessionCore::retire() {
  const Error reason = refusal();
  initiator_.fail_all(reason);
  sender_.fail_all(reason);
  state_ = State::down;
  host_->leave(*this);
  short_timer_.stop();
  close_timer_.stop();
  next_binding_.reset();
  run_callbacks();
  if (was_up_ || role_ == Role::connector) {
    announce(SessionEvent::down);
  }
  user_data_.reset();
  host_->control().forget(SessionRef(*this), !peer_knows_end_);
  ++handles_;
  self_ = {};  // May destroy this.
}

}  // namespace railyard
