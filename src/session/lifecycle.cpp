// How a session comes up, sleeps through idleness, and goes down.

#include "base/errors.hpp"
#include "base/text.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// Time for a last frame to leave before the lanes are fenced. Nothing waits for the peer's worker.
constexpr auto linger_time = std::chrono::milliseconds(100);
constexpr std::size_t longest_reason = 1024;
// Nothing acknowledges a goodbye. If all are lost, the peer learns of the end but not of its
// reason.
constexpr unsigned goodbyes_under_loss = 6;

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
      link_(*host_),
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
  self_ = Access::make<Session>(*this);
  --handles_;  // Ours must not keep the session open.
  host_->join(*this);
  schedule();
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
    peer_incarnation_ = binding.info.peer_incarnation;
    peer_max_message_size_ = binding.peer_max_message_size;
    heard_ = binding.heard;
    become(State::greeting,
           role_ == Role::connector ? std::optional(wire::Kind::hello) : std::nullopt);
  }
  LaneOrders orders = std::move(binding.orders);
  const std::uint32_t turn = binding.turn;
  Path& path = link_.add(std::make_unique<Path>(*this, std::move(binding)), turn);
  host_->counters().lanes.add();
  lookout_.on_attached(path, role_ == Role::connector);
  lookout_.obey(path, std::move(orders));
  start_ticking();
  if (peer_restarted) {
    announce(SessionEvent::restarted);
  }
}

void SessionCore::give_orders(LaneId lane, LaneOrders orders) {
  if (Path* const path = link_.paths().find(lane); path != nullptr && state_ < State::lingering) {
    lookout_.obey(*path, std::move(orders));
  }
}

void SessionCore::check_lanes(bool peer_asked) {
  // A peer that asks is being polled, so its probes need no ration.
  for (const auto& path : link_.paths()) {
    path->vigil.unheard_probes = peer_asked ? 0 : path->vigil.unheard_probes;
  }
  lookout_.probe_all();
  schedule();
}

void SessionCore::elect_primary() {
  link_.paths().elect();
  schedule();
  const Path* const primary = link_.paths().primary();
  asked_for_lanes_ = asked_for_lanes_ && std::ranges::none_of(link_.paths(), [](const auto& path) {
                       return path->usable() && path->state == Path::State::working;
                     });
  if (primary != nullptr && std::exchange(described_lane_, primary->id) != primary->id) {
    const std::lock_guard lock(mutex_);
    info_ = primary->info;
  }
}

void SessionCore::become(State state, std::optional<wire::Kind> signal) {
  state_ = state;
  signal_ = signal;
  link_.close_short_way();
  direct_ = state == State::open && !signal;
  if (state >= State::lingering) {
    tick_timer_.stop();
    lookout_.stop();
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
    sender_.on_goodbye();
    abort(railyard::fail(
        code, "{} {}", info().peer,
        printable(as_text(decoder.take(std::min(decoder.rest().size(), longest_reason))))));
  } else if (kind == wire::Kind::hello && !connector && state_ == State::greeting) {
    on_hello(body);
  } else if (kind == wire::Kind::welcome && connector && state_ == State::greeting) {
    become(State::open);
    was_up_ = true;
    announce(SessionEvent::up);
  } else {
    return false;
  }
  return true;
}

void SessionCore::on_hello(Bytes greeting) {
  Status verdict;
  if (const AcceptHandler* const accept = host_->handlers().accept()) {
    verdict = Error(Errc::rejected, "its accept handler threw");
    host_->run([&] { verdict = (*accept)(self_, greeting); });
  }
  if (!verdict) {
    say_goodbye(
        railyard::fail(Errc::rejected, "rejected the session: {}", verdict.error().detail()));
    return;
  }
  become(State::open, wire::Kind::welcome);
  was_up_ = true;
  announce(SessionEvent::up);
}

/// Whether anything that this side has accepted has yet to end.
bool SessionCore::unfinished() const {
  return !sender_.idle() || initiator_.has_transfers() || open_calls_ != 0 ||
         receiver_.has_nacks_to_send() || link_.has_undelivered_messages();
}

bool SessionCore::quiet() const {
  return !unfinished() && receiver_.idle() && initiator_.idle() && target_.idle() && !signal_ &&
         link_.all_delivered() && !lookout_.has_fences_to_send();
}

void SessionCore::start_ticking() {
  quiet_for_ = {};
  if (!tick_timer_.running()) {
    host_->loop().timers().start(tick_timer_, host_->loop().now() + host_->settings().tick);
  }
}

void SessionCore::on_tick() {
  const SessionSettings& settings = host_->settings();
  if (link_.paths().empty() && !asked_for_lanes_) {
    return;
  }
  host_->loop().timers().start(tick_timer_, host_->loop().now() + settings.tick);
  // The request may have been lost, or have crossed the connector's decision to park.
  if (asked_for_lanes_ && link_.paths().primary() == nullptr) {
    host_->control().reopen(SessionRef(*this));
  }
  const std::uint32_t news = link_.expected() + link_.word_mark();
  const bool heard = std::exchange(heard_at_tick_, news) != news;
  const bool sent = std::exchange(frames_at_tick_, link_.next_number()) != link_.next_number();
  if (heard) {
    heard_->store(true, std::memory_order_relaxed);
  }
  const bool in_use = initiator_.on_tick() || heard || sent || !quiet();
  lookout_.on_tick(in_use, heard);
  if (in_use || asked_for_lanes_ || !direct_ || closing_) {
    quiet_for_ = {};
    return;
  }
  quiet_for_ += settings.tick;
  if (role_ == Role::connector && settings.idle_timeout != Duration{} &&
      quiet_for_ > settings.idle_timeout) {
    quiet_for_ = {};
    host_->control().park(SessionRef(*this));
  } else {
    calls_.trim();
    link_.give_back_credits();
    link_.flush();
  }
}

void SessionCore::close(Deadline deadline) {
  Admission was = admission_;
  while (was < Admission::replies && !admission_.compare_exchange_weak(was, Admission::replies)) {
  }
  if (was != Admission::none) {
    on_worker([deadline](SessionCore& self) { self.begin_close(deadline, Errc::closed); });
  }
}

void SessionCore::begin_drain() {
  draining_ = owes_draining_ = true;
  schedule();
}

void SessionCore::on_peer_draining() {
  Admission expected = Admission::all;
  admission_.compare_exchange_strong(expected, Admission::no_calls);
}

void SessionCore::begin_close(Deadline deadline, Errc reason) {
  if (state_ >= State::lingering || verdict_) {
    return;
  }
  admission_ = Admission::replies;
  closing_ = closing_.value_or(reason);
  close_deadline_ = std::min(close_deadline_, deadline);
  host_->loop().timers().start(close_timer_, close_deadline_);
  schedule();
}

void SessionCore::review_state() {
  if (state_ >= State::lingering || verdict_) {
    return;
  }
  if (link_.out_of_memory()) {
    abort(Errc::no_memory);
  } else if (closing_ && !unfinished()) {
    on_close_timer();
  } else if (state_ != State::connecting && link_.paths().primary() == nullptr && !quiet() &&
             !std::exchange(asked_for_lanes_, true)) {
    host_->control().reopen(SessionRef(*this));
    start_ticking();
  }
}

void SessionCore::on_close_timer() {
  if (state_ >= State::lingering || verdict_) {
    abort(verdict_.value_or(Errc::closed));
    return;
  }
  set_reason(*closing_);
  if (link_.paths().empty()) {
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
  bool said = false;
  for (const auto& path : link_.paths()) {
    const bool open = path->state != Path::State::unheard && path->state != Path::State::closing;
    for (unsigned left = path->congestion ? goodbyes_under_loss : 1;
         open && left != 0 && link_.signal(*path, wire::Kind::close, body.bytes()); --left) {
      said = true;
      peer_knows_end_ = peer_knows_end_ || (!path->keeps_frames && !path->drain);
    }
  }
  link_.flush();
  // Errors never wait, and only a fence ends an operation that has lent its buffer.
  if (!said || (was_up_ && (!sender_.idle() || initiator_.has_transfers()))) {
    abort(reason);
    return;
  }
  set_reason(reason);
  become(State::lingering);
  host_->loop().timers().start(close_timer_, host_->loop().now() + linger_time);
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
  for (const auto& path : link_.paths()) {
    path->close({});
  }
  link_.paths().elect();
}

void SessionCore::protocol_error(const char* what) {
  if (state_ >= State::ending) {
    return;
  }
  link_.inbound().protocol_errors.add();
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
  if (link_.paths().empty() || state_ >= State::lingering) {
    abort(reason);
  } else if (!verdict_) {
    // Timers come after ports. If this worker was busy, the peer's last frames are still unread.
    verdict_ = reason;
    host_->loop().timers().start(close_timer_, host_->loop().now());
  }
}

void SessionCore::on_closed(Path& path, const Error& cause) {
  const Error reason = initiator_.explain(path, cause);
  host_->counters().lanes.subtract();
  const bool corrupt = reason.code() == Errc::protocol;
  path.counters.protocol_errors.add(corrupt ? 1 : 0);
  const bool was_in_use = path.state == Path::State::working || path.state == Path::State::suspect;
  if (state_ == State::lingering ||
      (path.durable() && was_in_use && !(path.drain && path.drain->told_peer))) {
    path.state = Path::State::closing;
    abort(railyard::fail(corrupt ? Errc::protocol : Errc::peer_lost,
                         "lost {}: {}; check that it is running, and connect again", info().peer,
                         reason.detail()));
  }
  const bool abandoned_writes = initiator_.on_lane_closed(path, reason);
  // A peer that died in the middle of a read will never say that it has finished.
  if (const Status why = status(); !why && (why.error().code() == Errc::peer_lost ||
                                            why.error().code() == Errc::peer_restarted)) {
    initiator_.disown_readers();
  }
  if (state_ < State::lingering) {
    lookout_.on_closed(path, reason, abandoned_writes);
  }
  const std::unique_ptr<Path> gone = link_.remove(path);
  if (link_.paths().empty()) {
    target_.on_all_fenced();
  }
  schedule();
}

void SessionCore::retire() {
  const Error reason = refusal();
  link_.close();
  deliveries_.clear();
  receiver_.clear();
  calls_.clear();
  target_.clear();
  initiator_.fail_all(reason);
  sender_.fail_all(reason);
  state_ = State::down;
  host_->leave(*this);
  short_timer_.stop();
  close_timer_.stop();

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
