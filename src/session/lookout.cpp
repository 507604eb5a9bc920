#include "session/lookout.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "rails/health.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

using namespace std::chrono_literals;
using State = Path::State;

// Longer than a jumbo frame, so that a rail which drops full-size packets cannot answer it.
constexpr std::size_t full_size_probe = 16 * kib;
// Long enough for TCP to repair one loss by itself. Its frames have gone by other lanes meanwhile.
constexpr Duration suspect_time = 300ms;
// Posted copies can be replayed only after a fence, so the wait is short.
constexpr Duration least_suspect_time_with_copies = 20ms;
constexpr Duration ask_driver_after = 200ms;
constexpr Duration longest_pause = 500ms;
// A lane that loses nothing delivers every probe in the end. More would only fill the receive queue
// of a worker that is not being polled, and on a shared queue pair that holds up its neighbours.
constexpr unsigned most_unheard_probes = 4;
constexpr unsigned then_one_probe_in = 64;
constexpr std::size_t most_fences = 4096;

/// Between probes: it grows with the silence, which may only be a worker that is not being polled.
Duration pause_after(Duration silence, Duration least) {
  return std::max(least, std::min(silence / 4, longest_pause));
}

std::size_t full_size_on(const Path& path) {
  return std::min(full_size_probe, path.longest_unsplit_body());
}

bool is_alarmed(const Path& path) {
  return path.gauge.waiting() && path.vigil.alarm_for != Deadline{} &&
         path.vigil.alarm_for == path.gauge.silent_since();
}

Duration time_as_suspect(const Path& path) {
  const Duration least = path.posted_copies != 0 ? least_suspect_time_with_copies : suspect_time;
  return std::max(least, 2 * path.gauge.timeout());
}

Error silence_on(const Path& path, Duration silence) {
  return fail(Errc::unreachable, "{} was silent for {}; check the cable and the switch",
              path.info.peer_nid,
              format_duration(std::chrono::ceil<std::chrono::milliseconds>(silence)));
}

}  // namespace

Deadline Lookout::now() const { return session_.host().loop().now(); }

void Lookout::on_attached(Path& path, bool connected_here) {
  if (connected_here) {
    begin_proof(path);
  } else {
    path.state = State::unheard;
  }
}

void Lookout::begin_proof(Path& path) {
  path.state = path.durable() ? State::working : State::unproven;
  if (path.durable()) {
    session_.host().control().on_answer(SessionRef(session_), path.id);
  } else {
    path.gauge.demand_answer();
  }
  probe(path);
  // An earlier attempt that the peer gave up, over a link too broken to say so.
  for (const auto& other : link_.paths()) {
    if (other->state == State::unheard && !other->durable() && other->order == path.order &&
        other->id < path.id) {
      close(*other, {});
    }
  }
  reconsider();
}

void Lookout::obey(Path& path, LaneOrders orders) {
  if (orders.fault != path.orders.fault) {
    path.set_fault(orders.fault, session_.host().loop());
    path.vigil.unheard_probes = 0;  // The drill may have dropped them.
    link_.ack_now();
  }
  path.orders = std::move(orders);
  // Frames on a durable lane have no copy, so it is never closed under them.
  if (path.orders.duty == LaneOrders::Duty::close && !path.durable()) {
    close(path, {});
  } else if (path.orders.duty != LaneOrders::Duty::serve) {
    begin_drain(path);
  }
  reconsider();
}

void Lookout::begin_drain(Path& path) {
  if (!path.drain) {
    path.drain = {.last_serial = path.gauge.take_serial()};
    reconsider();
  }
}

void Lookout::reconsider() {
  on_duty_ = true;
  session_.elect_primary();
}

void Lookout::close(Path& path, std::optional<Error> blame) {
  if (path.state == State::closing) {
    return;
  }
  if (path.usable()) {
    path.counters.failovers.add();
  }
  // Replay need not wait for the fence: a frame that still arrives is a duplicate.
  link_.replay().write_off(path);
  path.close(std::move(blame));
  link_.ack_now();
  reconsider();
}

void Lookout::on_closed(Path& path, const Error& reason, bool abandoned_writes) {
  const bool drained = path.drain && path.drain->told_peer;
  // These come from what was asked of the lane, and say nothing about its rails. A peer's NIC also
  // hangs up when a copy fails, which it cannot do over a dead link.
  const Errc code = reason.code();
  const bool excused =
      path.state != State::closing &&
      (code == Errc::closed || code == Errc::bad_key || code == Errc::mapping_failed ||
       (code == Errc::peer_lost && path.port.needs_registration && path.borrower));
  const bool blameless = excused || path.drain || path.state == State::unheard;
  close(path, blameless ? std::nullopt : std::optional(reason));
  if (!drained) {
    to_ask_.push_back({path.id, excused ? 1U : 0U});
  }
  if (abandoned_writes) {
    unfenced_.push_back(path.id);
  }
  session_.host().control().on_closed(SessionRef(session_), path.id, path.failure);
}

bool Lookout::on_fence(const wire::Fence& fence) {
  if (Path* const path = link_.paths().find(fence.lane); path != nullptr && !path->durable()) {
    const Error blame =
        fail(Errc::unreachable, "the peer gave up on {}; see its log", path->info.peer_nid);
    close(*path, fence.excused != 0 ? std::nullopt : std::optional(blame));
  }
  to_confirm_.push_back(fence.lane);
  return to_confirm_.size() <= most_fences;
}

void Lookout::on_fenced(LaneId lane) { std::erase(unfenced_, lane); }

void Lookout::pump() {
  std::erase_if(to_ask_, [this](const wire::Fence& fence) {
    return link_.send(wire::Kind::fence, bytes_of(fence));
  });
  std::erase_if(to_confirm_, [this](LaneId lane) {
    return link_.paths().find(lane) == nullptr && link_.send(wire::Kind::fenced, bytes_of(lane));
  });
}

bool Lookout::on_probe(Path& path, Bytes body) {
  Decoder decoder(body);
  const auto probe = decoder.get<wire::Probe>();
  if (!decoder.ok()) {
    return false;
  }
  on_duty_ = true;
  path.vigil.to_answer = probe;
  path.vigil.answer_in_full = !decoder.rest().empty();
  if (probe.drained != 0) {
    begin_drain(path);
    path.drain->peer_is_done = true;
  }
  // This spares our own frames on that lane a timeout of their own.
  if (Path* const other = link_.paths().find(probe.suspect);
      other != nullptr && other != &path && other->usable() && path.usable()) {
    suspect(*other);
  }
  return true;
}

bool Lookout::on_ack(Path& path, Bytes body) {
  if (body.empty()) {
    return true;
  }
  Decoder decoder(body);
  const auto ack = decoder.get<wire::Ack>();
  const Bytes bitmap = decoder.take(ack.bitmap_size);
  if (!decoder.ok() || (ack.answers != 0 && wire::before(path.gauge.serial(), ack.serial))) {
    return false;
  }
  if (ack.answers != 0 && wire::before(path.arrived_serial, ack.serial)) {
    path.arrived_serial = ack.serial;
  }
  if (ack.answers != 0 && path.congestion) {
    path.congestion->on_answer(ack.serial, now());
  }
  link_.on_selective_ack(bitmap);
  // A lane that is in doubt must show that it carries full-size frames.
  if (ack.answers != 0 && (path.state == State::working || !decoder.rest().empty())) {
    on_answer(path);
  }
  return true;
}

void Lookout::on_answer(Path& path) {
  const State before = std::exchange(path.state, State::working);
  if (before == State::suspect) {
    path.gauge.on_false_alarm();
  }
  path.gauge.on_answer(now());
  path.vigil.answered_at = now();
  if (before != State::working) {
    reconsider();
  }
  if (before != State::working || path.orders.recovering) {
    session_.host().control().on_answer(SessionRef(session_), path.id);
  }
}

Path* Lookout::witness(const Path& path, Deadline time) const {
  const auto found = std::ranges::find_if(link_.paths(), [&](const auto& other) {
    return other.get() != &path && other->state == State::working &&
           other->gauge.last_progress() > time;
  });
  return found == link_.paths().end() ? nullptr : found->get();
}

/// For a lane that is overdue. The peer may be interrupted between its words on two lanes, so it
/// takes two words on another, some time apart, to show that the fault is this lane's.
void Lookout::judge(Path& path, Deadline now) {
  Path::Vigil& vigil = path.vigil;
  if (path.state == State::suspect) {
    if (!path.durable() && witness(path, vigil.suspect_since + time_as_suspect(path)) != nullptr) {
      close(path, silence_on(path, now - path.gauge.silent_since()));
    }
  } else if (vigil.verdict_after == Deadline{}) {
    if (witness(path, vigil.alarm_at) != nullptr) {
      vigil.verdict_after = vigil.next_probe = now + path.gauge.timeout() / 2;
    }
  } else if (Path* const other = witness(path, vigil.verdict_after)) {
    suspect(path);
    to_denounce_ = path.id;
    probe(*other);
  }
}

void Lookout::suspect(Path& path) {
  if (path.usable()) {
    path.counters.failovers.add();
  }
  path.state = State::suspect;
  path.vigil.suspect_since = now();
  link_.replay().write_off(path);
  path.gauge.demand_answer();
  probe(path);
  link_.ack_now();
  reconsider();
}

void Lookout::probe(Path& path) {
  if (path.state != State::unheard && path.state != State::closing) {
    path.gauge.on_probe();
    path.vigil.owes_probe = true;
    on_duty_ = true;
  }
}

void Lookout::probe_all() {
  for (const auto& path : link_.paths()) {
    // One that is alarmed already keeps its own pace.
    if (!is_alarmed(*path)) {
      probe(*path);
    }
  }
}

void Lookout::on_tick(bool in_use, bool heard) {
  for (const auto& path : link_.paths()) {
    path->gauge.age();
    if (path->congestion) {
      path->congestion->age();
    }
  }
  const bool may_fail = std::ranges::any_of(link_.paths(), &Path::keeps_frames);
  if (in_use && may_fail && (!heard || link_.paths().size() > 1)) {
    probe_all();
    session_.schedule();
  }
}

void Lookout::watch(Deadline now) {
  Deadline next = watch_for_lost_ack(now);
  for (const auto& path : link_.paths()) {
    if (path->state != State::closing) {
      path->gauge.stamp(now);
      next = std::min({next, watch_recovery(*path, now), watch_silence(*path, now)});
    }
  }
  on_duty_ = false;
  for (const auto& path : link_.paths()) {
    if (path->congestion) {
      next = std::min(next, watch_tail(*path, now));
    }
    send_owed(*path);
    advance_drain(*path);
    path->gauge.stamp(now);
    if (path->state != State::closing && path->gauge.waiting() && !is_alarmed(*path)) {
      next = std::min(next, path->gauge.silent_since() + path->gauge.timeout());
    }
    on_duty_ = on_duty_ || path->keeps_frames || path->gauge.waiting() || path->drain ||
               path->vigil.to_answer || path->orders.recovering;
  }
  // A timer that is too early does no harm, and leaving it is cheaper than moving it.
  if (next != no_deadline && (!timer_.running() || next < timer_due_)) {
    timer_due_ = next;
    session_.host().loop().timers().start(timer_, next);
  }
}

void Lookout::on_timer() {
  on_duty_ = true;
  session_.schedule();
}

Deadline Lookout::watch_silence(Path& path, Deadline now) {
  Path::Vigil& vigil = path.vigil;
  if (!path.gauge.waiting() || path.gauge.silent_since() == Deadline{}) {
    return no_deadline;
  }
  const Duration silence = now - path.gauge.silent_since();
  if (!is_alarmed(path)) {
    if (silence < path.gauge.timeout()) {
      return no_deadline;
    }
    vigil.alarm_for = path.gauge.silent_since();
    vigil.alarm_at = vigil.next_probe = now;
    vigil.verdict_after = {};
  }
  judge(path, now);
  if (path.state != State::closing && now >= vigil.next_probe) {
    if (silence >= ask_driver_after && path.lane->is_cut()) {
      close(path, silence_on(path, silence));
    }
    probe_all();
    probe(path);
    vigil.next_probe = now + pause_after(silence, path.gauge.timeout() / 2);
  }
  return path.state != State::closing ? vigil.next_probe : no_deadline;
}

/// Nothing overtakes the last frames of a burst, so only a probe can show that they are lost. Where
/// loss is usual, that cannot wait for the alarm.
Deadline Lookout::watch_tail(Path& path, Deadline now) {
  Congestion& congestion = *path.congestion;
  if (path.state == State::unheard || path.state >= State::suspect ||
      !(path.gauge.waiting() || congestion.has_fragments())) {
    congestion.on_idle();
    return no_deadline;
  }
  if (now >= congestion.stamp(now)) {
    probe(path);
  }
  send_owed(path);
  // A probe that found no room is still owed, and leaves when there is some.
  return path.vigil.owes_probe ? no_deadline : congestion.stamp(now);
}

/// Probes earn a rail its health back. During a drill they also repeat what a lost acknowledgement
/// said, to a peer that does not expect its lane to lose any. In a drain they repeat the offer.
Deadline Lookout::watch_recovery(Path& path, Deadline now) {
  const bool wanted =
      path.orders.recovering || path.faulty || (path.drain && path.drain->told_peer);
  if (!wanted || path.state != State::working || path.gauge.probing()) {
    return no_deadline;
  }
  const Deadline due = path.vigil.answered_at + Health::probe_interval;
  if (now < due) {
    return due;
  }
  path.vigil.answered_at = now;
  probe(path);
  return no_deadline;
}

/// An acknowledgement is not itself acknowledged. So whoever waits for one asks again.
Deadline Lookout::watch_for_lost_ack(Deadline now) {
  const Path* const primary = link_.paths().primary();
  if (!link_.awaits_word() || std::ranges::none_of(link_.paths(), &Path::keeps_frames)) {
    word_awaited_since_ = {};
    return no_deadline;
  }
  const Duration timeout = primary != nullptr ? primary->gauge.timeout() : Gauge::least_timeout;
  if (std::exchange(word_mark_, link_.word_mark()) != link_.word_mark() ||
      word_awaited_since_ == Deadline{}) {
    word_awaited_since_ = now;
    next_reminder_ = now + timeout;
  } else if (now >= next_reminder_) {
    const auto watched = [](const auto& path) {
      return path->state < State::suspect && !path->gauge.empty();
    };
    if (std::ranges::none_of(link_.paths(), watched)) {
      probe_all();
    }
    next_reminder_ = now + pause_after(now - word_awaited_since_, timeout);
  }
  return next_reminder_;
}

void Lookout::advance_drain(Path& path) {
  if (!path.drain || path.state == State::closing || !path.gauge.empty()) {
    return;
  }
  // Neither side has a copy of what it sent on a durable lane, so a probe must follow that through.
  // The count of frames received would not do: it may wait for a replay, which waits for a lane.
  if (path.durable() && wire::before(path.arrived_serial, path.drain->last_serial)) {
    if (path.state != State::unheard && !path.gauge.probing()) {
      path.gauge.demand_answer();
      probe(path);
      send_owed(path);
    }
    return;
  }
  if (path.drain->peer_is_done || path.state == State::unheard) {
    path.drain->told_peer = true;
    close(path, {});
  } else if (!std::exchange(path.drain->told_peer, true)) {
    probe(path);
    send_owed(path);
  }
}

void Lookout::send_owed(Path& path) {
  Path::Vigil& vigil = path.vigil;
  if (path.state == State::closing) {
    return;
  }
  if (vigil.to_answer &&
      link_.send_ack(path, &*vigil.to_answer, vigil.answer_in_full ? full_size_on(path) : 0)) {
    vigil.to_answer.reset();
  }
  if (!vigil.owes_probe) {
    return;
  }
  if (path.outlet->capabilities().lossless && vigil.unheard_probes >= most_unheard_probes &&
      vigil.unheard_probes % then_one_probe_in != 0) {
    ++vigil.unheard_probes;
    vigil.owes_probe = false;
    return;
  }
  const bool denounces = path.state == State::working;
  const wire::Probe probe{.serial = path.gauge.serial(),
                          .suspect = denounces ? to_denounce_ : 0,
                          .drained = path.drain && path.drain->told_peer ? 1U : 0U};
  const bool in_full = path.state != State::working || path.orders.recovering ||
                       ((is_alarmed(path) || path.congestion) && path.gauge.in_flight() > kib);
  if (link_.signal(path, wire::Kind::probe, bytes_of(probe), in_full ? full_size_on(path) : 0)) {
    vigil.owes_probe = false;
    ++vigil.unheard_probes;
    if (path.congestion) {
      path.congestion->on_probe(probe.serial, now());
    }
    to_denounce_ = denounces ? 0 : to_denounce_;
  }
}

}  // namespace railyard
