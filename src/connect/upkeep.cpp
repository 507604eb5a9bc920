// How the switchboard follows the health of rails, and keeps each session's lanes in step with it.

#include <algorithm>

#include "base/errors.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "connect/switchboard.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// Beyond `peer-timeout`: time for one more probe, so that any shorter cut is survived.
constexpr auto time_to_redial = std::chrono::seconds(1);
// A peer's call for a lane may have crossed a lane that is newer than this.
constexpr auto crossing_time = std::chrono::milliseconds(500);

}  // namespace

void Switchboard::review(Line& line) {
  if (line.verdict || line.trunk->peer == nullptr) {
    return;
  }
  PeerPaths& paths = line.trunk->paths;
  const auto wanted = line.entry && !line.parked ? paths.wanted(line.pins, line.refusals, line.gpus)
                                                 : std::vector<RailPair>();
  const auto is_wanted = [&](const LaneRecord& lane) {
    return std::ranges::count(wanted, lane.rails) != 0;
  };
  // A stand-in stays until what it stood in for has answered.
  const bool can_spare =
      line.parked || std::ranges::any_of(line.lanes, [&](const auto& entry) {
        const LaneRecord& lane = entry.second;
        return is_wanted(lane) && lane.first_answer && lane.orders.duty == LaneOrders::Duty::serve;
      });
  for (auto& [id, lane] : line.lanes) {
    LaneOrders orders = paths.find(lane.rails)->orders();
    orders.duty = std::max(
        {orders.duty, lane.orders.duty,
         can_spare && !is_wanted(lane) ? LaneOrders::Duty::drain : LaneOrders::Duty::serve});
    if (std::exchange(lane.orders, orders) != orders) {
      line.session->on_worker(
          [which = id, orders](SessionCore& core) { core.give_orders(which, orders); });
    }
  }
  if (line.entry) {
    keep_lanes(line, wanted);
  }
}

void Switchboard::review(Trunk& trunk) {
  for (const auto& [number, line] : trunk.lines) {
    review(*line);
  }
}

void Switchboard::refresh(Trunk& trunk) {
  const Peer& peer = *trunk.peer;
  trunk.probes.clear();
  trunk.paths.refresh(parts_.rails.visible(peer.route()), peer.card(), peer.route(),
                      parts_.loop.now());
  review(trunk);
}

void Switchboard::rouse(Line& line, bool peer_asked) {
  if (std::exchange(line.parked, false)) {
    review(line);
  } else {
    line.session->on_worker([peer_asked](SessionCore& core) { core.check_lanes(peer_asked); });
  }
}

void Switchboard::on_card(Peer& peer) {
  Trunk& trunk = *trunk_of(peer);
  trunk.paths.on_new_card();
  refresh(trunk);
}

void Switchboard::on_rails_changed() {
  for (const auto& [key, trunk] : trunks_) {
    refresh(*trunk);
  }
}

void Switchboard::note_failure(Line& line, Pair& pair, const Error& failure) {
  const LaneOrders before = pair.orders();
  const Deadline now = parts_.loop.now();
  const Errc code = failure.code();
  const bool is_news = !pair.health.broken();
  // A peer that exits closes its lanes, and most hosts advertise some interface that leads nowhere.
  const bool usual =
      code == Errc::peer_lost || (!pair.tried && pair.local.nid.net.type == NetType::tcp);
  pair.health.on_failure(now);
  pair.tried = true;
  pair.last_failure = failure;
  if (is_news) {
    log(usual ? LogLevel::info : LogLevel::warning, "the path from {} ({}) has failed: {}",
        pair.name(), line.trunk->peer->address(), failure.detail());
    pair.next_probe = now + pair.health.next_wait(now, random_value<std::uint64_t>());
  }
  if (std::exchange(pair.connects, false) || pair.orders() != before) {
    review(*line.trunk);
  } else {
    review(line);
  }
}

void Switchboard::on_answer(const SessionCore& session, LaneId lane) {
  Line* const line = find(session);
  if (line == nullptr || line->verdict || !line->lanes.contains(lane)) {
    return;
  }
  line->need = Line::Need::none;
  line->end_timer.reset();
  LaneRecord& record = line->lanes.at(lane);
  Pair& pair = *line->trunk->paths.find(record.rails);
  const bool is_first = !record.first_answer;
  record.first_answer = record.first_answer.value_or(parts_.loop.now());
  const LaneOrders before = pair.orders();
  if (pair.health.broken()) {
    log(LogLevel::info, "the path from {} works again", pair.name());
  }
  const bool was_broken = pair.health.broken();
  pair.health.on_answer(parts_.loop.now());
  if (was_broken || pair.orders() != before) {
    review(*line->trunk);
  } else if (is_first) {
    review(*line);
  }
}

void Switchboard::on_closed(const SessionCore& session, LaneId lane,
                            const std::optional<Error>& failure) {
  Line* const line = find(session);
  if (line == nullptr || !line->lanes.contains(lane)) {
    return;
  }
  Trunk& trunk = *line->trunk;
  const LaneRecord record = std::move(line->lanes.extract(lane).mapped());
  Pair& pair = *trunk.paths.find(record.rails);
  --pair.lanes;
  if (line->verdict) {
    if (line->lanes.empty()) {
      end(line->session, *line->verdict);
    }
    return;
  }
  // A lane that closes before it has answered must not be dialled again without a pause.
  const bool stillborn =
      line->entry && !record.first_answer && record.orders.duty == LaneOrders::Duty::serve;
  if (line->need == Line::Need::overdue && line->lanes.empty()) {
    // If the lanes were only closed, the worker asks again, and the wait starts afresh.
    line->need = Line::Need::none;
    if (failure) {
      pair.last_failure = failure;
      end_for_want_of_lanes(*line);
    }
  }
  if (failure || stillborn) {
    note_failure(*line, pair, failure.value_or(Errc::peer_lost));
  } else {
    review(*line);
  }
}

/// Lanes that only this side still believes in are replaced, even if its worker is not being
/// polled.
void Switchboard::on_peer_has_no_lane(Line& line) {
  for (auto& [id, lane] : line.lanes) {
    if (lane.orders.duty == LaneOrders::Duty::serve && lane.orders.standing.type != NetType::shm &&
        lane.first_answer && parts_.loop.now() > *lane.first_answer + crossing_time) {
      lane.orders.duty = LaneOrders::Duty::close;
      line.session->on_worker([which = id, orders = lane.orders](SessionCore& core) {
        core.give_orders(which, orders);
      });
    }
  }
  rouse(line, true);
  review(line);
}

void Switchboard::park(const SessionCore& session) {
  Line* const line = find(session);
  // Without the discovery channel, the peer could not ask for a lane again.
  if (line != nullptr && !line->verdict && !line->trunk->peer->channel_silent()) {
    line->parked = true;
    review(*line);
  }
}

void Switchboard::reopen(const SessionCore& session) {
  Line* const line = find(session);
  if (line == nullptr || line->verdict) {
    return;
  }
  if (line->need == Line::Need::none) {
    line->need = Line::Need::waiting;
    line->needy_since = parts_.loop.now();
    const Duration limit = parts_.settings.discovery.peer_timeout + time_to_redial;
    line->end_timer = parts_.loop.after(limit, [this, line] {
      // A lane that has connected may only be waiting for the peer's worker to be polled.
      line->need = Line::Need::overdue;
      if (line->lanes.empty()) {
        end_for_want_of_lanes(*line);
      }
    });
  }
  if (line->entry) {
    line->parked = false;
    review(*line);
  } else {
    line->trunk->peer->signal(ControlType::reopen, line->number);
  }
}

void Switchboard::serve_gpus(const SessionCore& session, const Gpus& gpus) {
  Line* const line = find(session);
  if (line == nullptr || line->verdict) {
    return;
  }
  // With host memory at one end, every rail of the GPU has a partner already.
  if (line->entry && gpus.local && gpus.peer) {
    line->gpus.push_back(gpus);
    review(*line);
  }
  line->session->on_worker(
      [gpus, best = line->trunk->paths.best_between(gpus, line->pins, line->refusals)](
          SessionCore& core) { core.rma().initiator.gpu_lanes().on_best(gpus, best); });
}

void Switchboard::end_for_want_of_lanes(Line& line) {
  std::vector<std::string> causes;
  for (const NodeStatus::Path& path : status_of(*line.trunk->peer).paths) {
    if (path.state == "failed") {
      causes.push_back(fmt::format("{} to {}: {}", path.local_nid, path.peer_nid, path.reason));
    }
  }
  line.verdict =
      fail(Errc::peer_lost, "no rail has reached {} for {} (peer-timeout): {}",
           line.trunk->peer->address(), format_duration(parts_.settings.discovery.peer_timeout),
           causes.empty() ? "they have no net in common; add one with `railyard net add`"
                          : join(causes, "; "));
  line.dials.clear();
  line.dial_timer.reset();
  line.session->on_worker([reason = *line.verdict](SessionCore& core) { core.abort(reason); });
}

/// Asks the peer's slow path, over every rail, whether it lives. That shows it that we do.
void Switchboard::on_silence(Peer& peer) {
  Trunk& trunk = *trunk_of(peer);
  if (peer.side() != Side::dialler || trunk.lines.empty()) {
    return;
  }
  if (parts_.loop.now() < trunk.probes_rest_until) {
    return;
  }
  for (const auto& [number, line] : trunk.lines) {
    rouse(*line, false);
  }
  const auto& worker = parts_.workers.at(trunk.lines.begin()->second->session->host().index());
  for (const RailPair rails : trunk.paths.wanted({}, {})) {
    // The oldest stays, in case the path is only slow.
    trunk.probes.remove_if(
        [rails, seen = 0](const Dial& dial) mutable { return dial.rails == rails && seen++ != 0; });
    Dial& dial = trunk.probes.emplace_back();
    dial.rails = rails;
    start(dial, trunk, worker->host(),
          [this, &trunk, &dial](const Result<pmd::Connection>& answer) {
            if (!answer && answer.error().code() == alive_refusal) {
              trunk.peer->heard()->store(true);
              trunk.probes_rest_until = parts_.loop.now() + parts_.settings.discovery.keepalive / 2;
              trunk.probes.clear();
            } else {
              trunk.probes.remove_if([&dial](const Dial& other) { return &other == &dial; });
            }
          });
  }
}

}  // namespace railyard
