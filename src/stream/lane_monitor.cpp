#include "stream/lane_monitor.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "rails/health.hpp"
#include "stream/stream.hpp"

namespace railyard {
namespace {

using namespace std::chrono_literals;
using State = LaneState::State;

// This exceeds a jumbo frame, so that a rail which drops full-size packets cannot answer it.
constexpr std::size_t full_size_probe = 10 * kib;
// A lossless fabric may pause a link for hundreds of milliseconds, but its switches discard what
// they have held for about a second. So a longer silence is no pause.
constexpr Duration longest_fabric_pause = 1s;
constexpr Duration ask_driver_after = 200ms;
constexpr Duration report_silence_after = 50ms;
constexpr Duration longest_probe_gap = 500ms;
// A lane that loses nothing delivers every probe in the end. More would only fill the receive queue
// of a worker that is not being polled, and on a shared queue pair that holds up its neighbours.
constexpr unsigned most_unheard_probes = 4;
constexpr unsigned then_one_probe_in = 64;

/// The gap between probes grows with the silence, which may only be a worker that is not being
/// polled.
Duration gap_after(Duration silence, Duration least) {
  return std::max(least, std::min(silence / 4, longest_probe_gap));
}

std::size_t full_size_on(const LaneState& lane) {
  return std::min(full_size_probe, lane.longest_unsplit_body());
}

bool is_alarmed(const LaneState& lane) {
  return lane.stats.waiting() && lane.probes.alarm_for != Deadline{} &&
         lane.probes.alarm_for == lane.stats.silent_since();
}

/// Whether nothing is to be done for the lane until a frame that it carries is overdue.
bool is_settled(const LaneState& lane) {
  return lane.state == State::working && !lane.congestion && !lane.faulty && !lane.drain &&
         !lane.config.recovering && !lane.stats.probing() && !is_alarmed(lane) &&
         !lane.probes.owes_probe && !lane.probes.to_answer;
}

/// Whether a probe can arrive only after all that was sent before it.
bool keeps_order(const LaneState& lane) {
  return lane.outlet->capabilities().ordered && lane.outlet->capabilities().lossless;
}

/// Whether a probe must show that the lane carries full-size frames.
bool needs_full_probe(const LaneState& lane) {
  if (lane.state == State::unproven || lane.config.recovering) {
    return true;
  }
  return !keeps_order(lane) &&
         (lane.state == State::suspect ||
          ((is_alarmed(lane) || lane.congestion) && lane.stats.in_flight() > kib));
}

/// If a lane is only congested, its frames still arrive, and their replay adds to the congestion.
/// So if the `other` lane has been slow too, a replay waits until it costs little beside the
/// silence.
bool is_worth_replaying(const LaneState& lane, const LaneState& other, Duration silence) {
  constexpr double share_of_silence = 1.0 / 8;
  constexpr double unmeasured_rate = 0.0003;  // about 2 Mbit/s
  const double rate = std::max(lane.stats.rate(), other.stats.rate());
  const double affordable = (rate != 0 ? rate : unmeasured_rate) * share_of_silence *
                            static_cast<double>(silence.count());
  return !other.stats.is_delayed() || lane.stats.in_flight() <= full_size_probe ||
         static_cast<double>(lane.stats.in_flight()) <= affordable;
}

Error silence_on(const LaneState& lane, Duration silence) {
  return fail(Errc::unreachable, "{} was silent for {}; check the cable and the switch",
              lane.info->peer_nid,
              format_duration(std::chrono::ceil<std::chrono::milliseconds>(silence)));
}

}  // namespace

Deadline LaneMonitor::now() const { return stream_.worker().loop().now(); }

void LaneMonitor::on_attached(LaneState& lane, bool connected_here) {
  if (connected_here) {
    begin_proof(lane);
  } else {
    lane.state = State::unheard;
  }
}

void LaneMonitor::begin_proof(LaneState& lane) {
  lane.state = lane.durable() ? State::working : State::unproven;
  if (lane.durable()) {
    stream_.listener().on_lane_answered(lane.id);
  } else {
    lane.stats.demand_answer();
  }
  probe(lane);
  // This closes an earlier attempt that the peer gave up, over a link too broken to say so.
  for (const auto& other : stream_.lanes()) {
    if (other->state == State::unheard && !other->durable() && other->place == lane.place &&
        other->id < lane.id) {
      close(*other, {});
    }
  }
  on_lanes_changed();
}

void LaneMonitor::configure(LaneState& lane, LaneConfig config) {
  if (config.fault != lane.config.fault) {
    lane.set_fault(config.fault, stream_.worker().loop());
    lane.probes.unheard_probes = 0;  // The drill may have dropped them.
    stream_.ack_now();
  }
  lane.config = std::move(config);
  // Frames on a durable lane have no copy, so it is never closed under them.
  if (lane.config.admin_state == LaneConfig::AdminState::close && !lane.durable()) {
    close(lane, {});
  } else if (lane.config.admin_state != LaneConfig::AdminState::serve) {
    begin_drain(lane);
  }
  on_lanes_changed();
}

void LaneMonitor::on_lanes_changed() {
  unsettled_ = true;
  stream_.elect_primary();
}

bool LaneMonitor::on_probe(LaneState& lane, Bytes body) {
  Decoder decoder(body);
  const auto probe = decoder.get<wire::Probe>();
  if (!decoder.ok()) {
    return false;
  }
  unsettled_ = true;
  lane.probes.to_answer = probe;
  lane.probes.answer_in_full = !decoder.rest().empty();
  if (probe.drained != 0) {
    begin_drain(lane);
    lane.drain->peer_is_done = true;
  }
  if (probe.bulk != 0 && stream_.is_connector()) {
    note_bulk();
  }
  if (probe.busy != 0) {
    note_busy(lane);
  }
  // Taking the peer's word spares our frames on that lane a timeout of their own.
  if (LaneState* const other = stream_.lanes().find(probe.suspect);
      other != nullptr && other != &lane && other->usable() && lane.usable() &&
      is_worth_replaying(*other, lane, LaneStats::least_timeout)) {
    suspect(*other);
  }
  return true;
}

bool LaneMonitor::on_ack(LaneState& lane, Bytes body) {
  if (body.empty()) {
    return true;
  }
  Decoder decoder(body);
  const auto ack = decoder.get<wire::Ack>();
  const Bytes bitmap = decoder.take(ack.bitmap_size);
  if (!decoder.ok() || (ack.answers != 0 && wire::before(lane.stats.serial(), ack.serial))) {
    return false;
  }
  if (ack.answers != 0 && wire::before(lane.arrived_serial, ack.serial)) {
    lane.arrived_serial = ack.serial;
  }
  if (ack.answers != 0 && lane.congestion) {
    lane.congestion->on_answer(ack.serial, now());
  }
  stream_.on_selective_ack(bitmap);
  // A lane that is in doubt must show that it carries full-size frames.
  if (ack.answers != 0 && (lane.state == State::working || !decoder.rest().empty() ||
                           (lane.state == State::suspect && keeps_order(lane)))) {
    on_answer(lane);
  }
  return true;
}

void LaneMonitor::on_answer(LaneState& lane) {
  const State before = std::exchange(lane.state, State::working);
  if (before == State::suspect) {
    lane.stats.on_false_alarm(now());
  }
  lane.stats.on_answer(now());
  lane.probes.answered_at = now();
  if (before != State::working) {
    on_lanes_changed();
  }
  if (before != State::working || lane.config.recovering) {
    stream_.listener().on_lane_answered(lane.id);
  }
}

LaneState* LaneMonitor::other_live_lane(const LaneState& lane, Deadline time) const {
  const auto found = std::ranges::find_if(stream_.lanes(), [&](const auto& other) {
    return other.get() != &lane && other->state == State::working &&
           other->stats.last_progress() > time;
  });
  return found == stream_.lanes().end() ? nullptr : found->get();
}

/// Finds a lane that has answered twice since `time` while this one has not, `gap` apart. Once
/// would not do, since the peer may be interrupted between its answers on two lanes.
LaneState* LaneMonitor::outliving_lane(LaneState& lane, Deadline time, Duration gap) {
  LaneState::ProbeState& probes = lane.probes;
  if (probes.verdict_after != Deadline{}) {
    return other_live_lane(lane, probes.verdict_after);
  }
  if (other_live_lane(lane, time) != nullptr) {
    probes.verdict_after = probes.next_probe = now() + gap;
  }
  return nullptr;
}

/// Decides whether traffic should leave an overdue lane.
void LaneMonitor::judge(LaneState& lane, Duration silence) {
  const Deadline alarm_at = lane.probes.alarm_at;
  LaneState* const other = outliving_lane(lane, alarm_at, lane.stats.timeout() / 2);
  if (other == nullptr || !is_worth_replaying(lane, *other, silence)) {
    return;
  }
  suspect(lane);
  // Or its frames would be replayed on lanes that the same cut has silenced.
  for (const auto& sibling : stream_.lanes()) {
    if (sibling->usable() && sibling->place.shares_rails_with(lane.place) &&
        sibling->stats.last_progress() <= alarm_at) {
      suspect(*sibling);
    }
  }
  to_report_ = lane.id;
  probe(*other);
}

void LaneMonitor::suspect(LaneState& lane) {
  if (lane.usable()) {
    lane.counters.failovers.add();
  }
  lane.state = State::suspect;
  lane.probes.verdict_after = {};
  stream_.ring().write_off(lane);
  lane.stats.demand_answer();
  probe(lane);
  stream_.ack_now();
  on_lanes_changed();
}

/// Copies that a NIC holds can be made again only after a fence, so `fence-timeout` may cut the
/// wait short.
Duration LaneMonitor::time_as_suspect(const LaneState& lane) const {
  const Duration time = std::max(longest_fabric_pause, 2 * lane.stats.timeout());
  return lane.posted_copies != 0 ? std::min(time, stream_.worker().settings().fence_timeout) : time;
}

bool LaneMonitor::is_overdue_suspect(LaneState& lane) {
  const Duration time = time_as_suspect(lane);
  return lane.state == State::suspect && !lane.durable() &&
         outliving_lane(lane, lane.stats.silent_since() + time, time / 16) != nullptr;
}

/// Only the connector can open lanes, so the acceptor says this in a probe. It does so each second,
/// since the probe may be lost.
[[gnu::noinline]] void LaneMonitor::note_bulk() {
  LaneState* const primary = stream_.lanes().primary();
  if (primary == nullptr) {
    return;
  }
  if (std::exchange(primary->config.may_spread, false)) {
    stream_.listener().on_bulk();
  } else if (!stream_.is_connector() && !primary->durable() && !std::exchange(has_bulk_, true)) {
    probe(*primary);
  }
}

/// The acceptor says this in a probe too.
void LaneMonitor::note_busy(LaneState& lane) {
  if (!lane.config.may_widen || std::exchange(lane.is_busy, true)) {
    return;
  }
  if (stream_.is_connector()) {
    stream_.listener().on_lane_busy(lane.id);
  } else {
    probe(lane);
  }
}

void LaneMonitor::probe(LaneState& lane) {
  if (lane.state != State::unheard && lane.state != State::closing) {
    lane.stats.on_probe();
    lane.probes.owes_probe = true;
    unsettled_ = true;
  }
}

void LaneMonitor::probe_all() {
  for (const auto& lane : stream_.lanes()) {
    // A lane that is alarmed already keeps its own pace.
    if (!is_alarmed(*lane)) {
      probe(*lane);
    }
  }
}

void LaneMonitor::on_tick(bool in_use, bool heard) {
  has_bulk_ = false;
  for (const auto& lane : stream_.lanes()) {
    lane->stats.age();
    if (lane->congestion) {
      lane->congestion->age();
    }
  }
  const bool may_fail = std::ranges::any_of(stream_.lanes(), &LaneState::keeps_frames);
  if (in_use && may_fail && (!heard || stream_.lanes().size() > 1)) {
    probe_all();
    stream_.schedule();
  }
}

void LaneMonitor::watch(Deadline now) {
  if (stream_.lanes().take_bulk()) [[unlikely]] {
    note_bulk();
  }
  bool waiting = false;
  if (may_fail_ && !unsettled_) {
    waiting = stream_.awaits_ack();
    for (const auto& lane : stream_.lanes()) {
      lane->stats.stamp(now);
      waiting = waiting || lane->stats.waiting();
    }
  }
  // No timeout is shorter than the least, so a timer that is due by then is early enough.
  if (unsettled_ ||
      (waiting && (!timer_.running() || timer_due_ > now + LaneStats::least_timeout))) {
    inspect(now);
  }
}

[[gnu::noinline]] void LaneMonitor::inspect(Deadline now) {
  Deadline next = watch_for_lost_ack(now);
  for (const auto& lane : stream_.lanes()) {
    if (lane->state != State::closing) {
      lane->stats.stamp(now);
      if (lane->stats.has_been_busy()) {
        note_busy(*lane);
      }
      next = std::min({next, watch_recovery(*lane, now), watch_silence(*lane, now)});
    }
  }
  may_fail_ = unsettled_ = false;
  for (const auto& lane : stream_.lanes()) {
    if (lane->congestion) {
      next = std::min(next, watch_tail(*lane, now));
    }
    send_owed(*lane);
    advance_drain(*lane);
    lane->stats.stamp(now);
    if (lane->state != State::closing && lane->stats.waiting() && !is_alarmed(*lane)) {
      next = std::min(next, lane->stats.silent_since() + lane->stats.timeout());
    }
    may_fail_ = may_fail_ || lane->keeps_frames;
    unsettled_ = unsettled_ || !is_settled(*lane);
  }
  // A timer that is too early does no harm, and leaving it is cheaper than moving it.
  if (next != no_deadline && (!timer_.running() || next < timer_due_)) {
    timer_due_ = next;
    stream_.worker().loop().timers().start(timer_, next);
  }
}

void LaneMonitor::on_timer() {
  stream_.release_ring();
  unsettled_ = true;
  stream_.schedule();
}

Deadline LaneMonitor::watch_silence(LaneState& lane, Deadline now) {
  LaneState::ProbeState& probes = lane.probes;
  if (!lane.stats.waiting() || lane.stats.silent_since() == Deadline{}) {
    return no_deadline;
  }
  const Duration silence = now - lane.stats.silent_since();
  if (!is_alarmed(lane)) {
    if (silence < lane.stats.timeout()) {
      return no_deadline;
    }
    probes.alarm_for = lane.stats.silent_since();
    probes.alarm_at = probes.next_probe = now;
    probes.verdict_after = {};
  }
  if (lane.state != State::suspect) {
    judge(lane, silence);
  }
  const bool is_overdue = is_overdue_suspect(lane);
  const bool due = now >= probes.next_probe;
  const bool is_cut = due && silence >= ask_driver_after && lane.driver->is_cut();
  if (lane.outlet->capabilities().backs_off) {
    if (is_cut || (due && is_overdue)) {
      stream_.listener().on_lane_stalled(lane.id, silence);
    }
  } else if (is_cut || is_overdue) {
    // A peer that has agreed to a drain closes the lane without answering.
    const bool proven = !lane.has_offered_end() && (is_cut || silence >= longest_fabric_pause);
    close(lane, proven ? std::optional(silence_on(lane, silence)) : std::nullopt);
    return no_deadline;
  }
  if (due) {
    if (now >= probes.alarm_at + report_silence_after && &lane == stream_.lanes().primary() &&
        stream_.lanes().size() > 1 && other_live_lane(lane, probes.alarm_at) == nullptr) {
      stream_.listener().on_silent(now - probes.alarm_at);
    }
    probe_all();
    probe(lane);
    probes.next_probe = now + gap_after(silence, lane.stats.timeout() / 2);
    // The other lanes' answers must be there when a suspect's time is up.
    if (const Duration left = time_as_suspect(lane) - silence; left > Duration{}) {
      probes.next_probe = std::min(probes.next_probe, now + left);
    }
  }
  return probes.next_probe;
}

/// Nothing overtakes the last frames of a burst, so only a probe can show that they are lost. Where
/// loss is usual, that cannot wait for the alarm.
Deadline LaneMonitor::watch_tail(LaneState& lane, Deadline now) {
  Congestion& congestion = *lane.congestion;
  if (lane.state == State::unheard || lane.state >= State::suspect ||
      !(lane.stats.waiting() || congestion.has_fragments())) {
    congestion.on_idle();
    return no_deadline;
  }
  if (now >= congestion.stamp(now)) {
    probe(lane);
  }
  send_owed(lane);
  // A probe that found no room is still owed, and leaves when there is some.
  return lane.probes.owes_probe ? no_deadline : congestion.stamp(now);
}

/// Probes earn a rail its health back. During a drill they also repeat what a lost acknowledgement
/// said, to a peer that does not expect its lane to lose any. In a drain they repeat the offer.
Deadline LaneMonitor::watch_recovery(LaneState& lane, Deadline now) {
  const bool wanted = lane.config.recovering || lane.faulty || lane.has_offered_end();
  if (!wanted || lane.state != State::working || lane.stats.probing()) {
    return no_deadline;
  }
  const Deadline due = lane.probes.answered_at + Health::probe_interval;
  if (now < due) {
    return due;
  }
  lane.probes.answered_at = now;
  probe(lane);
  return no_deadline;
}

/// An acknowledgement is not itself acknowledged. So whoever waits for one asks again.
Deadline LaneMonitor::watch_for_lost_ack(Deadline now) {
  const LaneState* const primary = stream_.lanes().primary();
  if (!stream_.awaits_ack() || std::ranges::none_of(stream_.lanes(), &LaneState::keeps_frames)) {
    ack_awaited_since_ = {};
    return no_deadline;
  }
  const Duration timeout = primary != nullptr ? primary->stats.timeout() : LaneStats::least_timeout;
  if (std::exchange(ack_mark_, stream_.ack_mark()) != stream_.ack_mark() ||
      ack_awaited_since_ == Deadline{}) {
    ack_awaited_since_ = now;
    next_reminder_ = now + timeout;
  } else if (now >= next_reminder_) {
    const auto watched = [](const auto& lane) {
      return lane->state < State::suspect && !lane->stats.empty();
    };
    if (std::ranges::none_of(stream_.lanes(), watched)) {
      probe_all();
    }
    next_reminder_ = now + gap_after(now - ack_awaited_since_, timeout);
  }
  return next_reminder_;
}

void LaneMonitor::send_owed(LaneState& lane) {
  LaneState::ProbeState& probes = lane.probes;
  if (lane.state == State::closing) {
    return;
  }
  if (probes.to_answer &&
      stream_.send_ack(lane, &*probes.to_answer, probes.answer_in_full ? full_size_on(lane) : 0)) {
    probes.to_answer.reset();
  }
  if (!probes.owes_probe) {
    return;
  }
  const bool in_full = needs_full_probe(lane);
  const unsigned most_unheard = in_full && keeps_order(lane) ? 1 : most_unheard_probes;
  if (lane.outlet->capabilities().lossless && probes.unheard_probes >= most_unheard &&
      probes.unheard_probes % then_one_probe_in != 0) {
    ++probes.unheard_probes;
    probes.owes_probe = false;
    return;
  }
  const bool reports = lane.state == State::working;
  const wire::Probe probe{.serial = lane.stats.serial(),
                          .suspect = reports ? to_report_ : 0,
                          .drained = static_cast<std::uint16_t>(lane.has_offered_end()),
                          .busy = static_cast<std::uint8_t>(lane.is_busy),
                          .bulk = static_cast<std::uint8_t>(has_bulk_)};
  if (stream_.signal(lane, wire::Kind::probe, bytes_of(probe), in_full ? full_size_on(lane) : 0)) {
    probes.owes_probe = false;
    ++probes.unheard_probes;
    if (lane.congestion) {
      lane.congestion->on_probe(probe.serial, now());
    }
    to_report_ = reports ? 0 : to_report_;
  }
}

}  // namespace railyard
