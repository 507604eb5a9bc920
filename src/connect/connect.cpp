// The switchboard's side of a session that this node opens. All its lanes are dialled at once, so a
// rail that cannot be reached holds nothing up, and each is dialled again for as long as it fails.

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "connect/switchboard.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

using namespace std::chrono_literals;

// How long a session's first lane waits for a better one, at least. RDMA is slower to connect.
constexpr Duration wait_for_better_rail = 2ms;
constexpr Duration wait_for_better_driver = 100ms;
constexpr unsigned wait_in_connect_times = 4;
// A kernel repeats a lost request ever more slowly, so a fresh one is quicker.
constexpr Duration redial_after = 1s;
constexpr Duration wait_after_shortage = 5s;
// The kernel takes up to a second to report a link that has just been set up.
constexpr Duration wait_for_link = 2s;

/// Whether the node itself said no, so that another rail would fare no better.
bool is_final(const Error& error) {
  const Errc code = error.code();
  return code == Errc::invalid_argument || code == Errc::shut_down || code == Errc::closed;
}

/// Whether one of the nodes is short of something. Other sessions may be doing well on that path.
bool is_shortage(const Error& error) {
  const Errc code = error.code();
  return code == Errc::no_memory || code == Errc::mapping_failed || code == Errc::peer_limit ||
         code == Errc::too_large;
}

}  // namespace

void Switchboard::connect(const SessionRef& session, const std::shared_ptr<PeerEntry>& entry,
                          const Destination& destination) {
  if (!session->status()) {
    return;  // It has been closed already, and may have been forgotten.
  }
  if (const Status room = check_limits(); !room) {
    end(session, room.error());
    return;
  }
  Line& line = lines_[&*session];
  line.session = session;
  line.entry = entry;
  line.begun = parts_.loop.now();
  line.pins = destination.pins;
  line.peer_worker = static_cast<std::uint16_t>(destination.worker.value_or(Ticket::any_worker));
  begin(line);
}

void Switchboard::begin(Line& line) {
  Peer* const peer = parts_.discovery.find(
      key_of(line.entry->sighting().value_or(Sighting{}).exchange, Side::dialler));
  if (peer == nullptr) {
    give_up(line);
    return;
  }
  if (line.trunk != trunk_of(*peer)) {
    line.trunk = trunk_of(*peer);
    line.number = ++line.trunk->last_session;
    line.trunk->lines[line.number] = &line;
    line.refusals.clear();
  }
  line.failures.clear();
  review(line);
}

void Switchboard::keep_lanes(Line& line, std::span<const RailPair> wanted) {
  line.dials.remove_if(
      [&](const Dial& dial) { return std::ranges::count(wanted, dial.rails) == 0; });
  Deadline next = release_connected(line);
  for (const RailPair rails : wanted) {
    const auto serves = [rails](const auto& lane) {
      return lane.second.rails == rails && lane.second.orders.duty == LaneOrders::Duty::serve;
    };
    if (std::ranges::none_of(line.lanes, serves)) {
      next = std::min(next, dial_if_due(line, rails));
    }
  }
  line.dial_timer.reset();
  if (!line.opened && line.dials.empty()) {
    const auto is_down = [](const auto& entry) { return !entry.second.up(); };
    next = line.begun + std::min(wait_for_link, parts_.settings.discovery.connect_timeout);
    if (parts_.loop.now() >= next || std::ranges::none_of(line.trunk->paths.all(), is_down)) {
      give_up(line);
      return;
    }
  }
  if (next != no_deadline) {
    line.dial_timer = parts_.loop.after(next - parts_.loop.now(), [this, &line] { review(line); });
  }
}

/// Returns when to ask again.
Deadline Switchboard::dial_if_due(Line& line, RailPair rails) {
  Trunk& trunk = *line.trunk;
  Pair& pair = *trunk.paths.find(rails);
  const Deadline now = parts_.loop.now();
  std::vector<const Dial*> pending;
  for (const Dial& dial : line.dials) {
    if (dial.rails == rails) {
      pending.push_back(&dial);
    }
  }
  const bool probes = line.opened && pair.health.broken() && !pair.connects;
  const auto refused = line.refusals.find(rails);
  if (!line.opened) {
    if (!pending.empty() || line.failures.contains(rails)) {
      return no_deadline;
    }
  } else if (refused != line.refusals.end() && now < refused->second) {
    return refused->second;
  } else if (probes) {
    // The sessions with one peer share their probes.
    if (now < pair.next_probe) {
      return pair.next_probe;
    }
    pair.next_probe = now + pair.health.next_wait(now, random_value<std::uint64_t>());
  } else if (!pending.empty() && now < pending.back()->begun + redial_after) {
    return pending.back()->begun + redial_after;
  }
  // The oldest stays, in case the path is only slow.
  line.dials.remove_if(
      [&](const Dial& dial) { return pending.size() > 1 && &dial == pending.back(); });

  const std::shared_ptr<SessionHost>& worker =
      parts_.workers.at(line.session->host().index())->host();
  Dial& dial = line.dials.emplace_back();
  dial.rails = rails;
  dial.ticket = {.acceptor_worker = line.peer_worker, .session = line.number};
  start(dial, trunk, worker, [this, &line, &dial](Result<pmd::Connection> connection) {
    on_dialled(line, dial, std::move(connection));
  });
  return probes ? pair.next_probe : now + redial_after;
}

/// `on_done` runs later, once, and may destroy the dial.
void Switchboard::start(Dial& dial, Trunk& trunk, const std::shared_ptr<SessionHost>& worker,
                        Function<void(Result<pmd::Connection>)> on_done) {
  const Peer& peer = *trunk.peer;
  LocalRail& rail = *parts_.rails.find(dial.rails.local);
  dial.begun = parts_.loop.now();
  dial.ticket.connector_worker = static_cast<std::uint16_t>(worker->index());
  dial.ticket.connector_rail = dial.rails.local;
  dial.ticket.acceptor_rail = dial.rails.remote;
  dial.ticket.exchange = peer.handshake().exchange();
  dial.ticket.epoch = ++trunk.last_epoch;

  const auto finish = [done = std::make_shared<decltype(on_done)>(std::move(on_done))](
                          Result<pmd::Connection> connection) {
    // Through a copy, which outlives this closure.
    (*std::shared_ptr(done))(std::move(connection));
  };
  const auto port = parts_.rails.port(rail, worker);
  const Duration limit = parts_.settings.discovery.connect_timeout;
  const Error error =
      port ? fail(Errc::unreachable, "no answer within {}", format_duration(limit)) : port.error();
  dial.timer = parts_.loop.after(port ? limit : Duration{}, [finish, error] { finish(error); });
  if (port) {
    pmd::RailInfo remote = trunk.paths.find(dial.rails)->remote;
    remote.up = true;  // The attempt will show.
    dial.port = *port;
    dial.attempt =
        rail.driver->connect(port->port, remote, peer.route(),
                             dial.ticket.sign(peer.handshake().secret(), Side::dialler), finish);
  }
}

void Switchboard::on_dialled(Line& line, Dial& dial, Result<pmd::Connection> connection) {
  const std::shared_ptr<Trunk> trunk = line.trunk;
  const RailPair rails = dial.rails;
  const auto answer = connection ? Ticket::verify(connection->ticket,
                                                  trunk->peer->handshake().secret(), Side::listener)
                                 : std::nullopt;
  if (answer && answer->epoch == dial.ticket.epoch) {
    trunk->peer->heard()->store(true);
    line.peer_worker = answer->acceptor_worker;
    line.dials.remove_if(
        [&](const Dial& other) { return other.rails == rails && &other != &dial; });
    dial.lane = std::move(connection->lane);
    dial.waits_until = parts_.loop.now() + wait_in_connect_times * (parts_.loop.now() - dial.begun);
    dial.timer.reset();
    dial.attempt.reset();
    Pair& pair = *trunk->paths.find(rails);
    // The others need not wait for this session's workers to prove the lane.
    if (!std::exchange(pair.connects, true) && pair.health.broken()) {
      review(*trunk);
    } else {
      review(line);
    }
    return;
  }

  const Error cause = connection ? Error(Errc::auth_failed, "its ticket is not from this discovery")
                                 : connection.error();
  line.dials.remove_if([&](const Dial& other) { return &other == &dial; });
  Pair& pair = *trunk->paths.find(rails);
  if (!line.opened) {
    line.failures.insert_or_assign(
        rails, fail(cause.code(), "{}: {}", pair.remote.nid.to_string(), cause.detail()));
  }
  if (is_shortage(cause)) {
    note_refusal(line, rails, cause);
  } else if (!is_final(cause)) {
    note_failure(line, pair, cause);
  } else if (line.opened) {
    end_as_closed(line);
  } else {
    line.failures = {{rails, line.failures.at(rails)}};
    report_failure(line);
  }
}

void Switchboard::note_refusal(Line& line, RailPair rails, const Error& refusal) {
  Pair& pair = *line.trunk->paths.find(rails);
  if (!std::exchange(pair.last_refusal, refusal)) {
    log(LogLevel::warning, "cannot open a lane from {}: {}", pair.name(), refusal.detail());
  }
  line.refusals[rails] = parts_.loop.now() + wait_after_shortage;
  review(line);
}

/// Hands over the lanes that have connected. The first waits a moment while a better one is being
/// dialled, or the session's first messages would leave by the wrong rail.
Deadline Switchboard::release_connected(Line& line) {
  const auto merit = [&line](const Dial& dial) {
    return merit_of(line.trunk->paths.find(dial.rails)->orders().standing, {});
  };
  line.dials.sort([&](const Dial& one, const Dial& other) { return merit(one) < merit(other); });
  for (auto place = line.dials.begin(); place != line.dials.end();) {
    if (!place->lane) {
      ++place;
      continue;
    }
    if (const Merit best = merit(line.dials.front()); !line.opened && best < merit(*place)) {
      const Duration least =
          best.type == merit(*place).type ? wait_for_better_rail : wait_for_better_driver;
      if (const Deadline limit = std::max(place->waits_until, place->begun + least);
          parts_.loop.now() < limit) {
        return limit;
      }
    }
    line.opened = true;
    line.failures.clear();
    hand_over(line, place->ticket, place->rails, place->port, std::move(place->lane));
    place = line.dials.erase(place);
  }
  return no_deadline;
}

void Switchboard::give_up(Line& line) {
  line.dials.clear();
  line.dial_timer.reset();
  if (line.awaits_ping) {
    return;
  }
  if (std::exchange(line.refreshed, true)) {
    report_failure(line);
    return;
  }
  // What the table knew may be out of date: the peer may have restarted, or a port come up.
  line.awaits_ping = true;
  parts_.table.look_up(line.entry->endpoint(), PeerTable::Age::fresh,
                       [this, session = line.session](const auto&, const Status& found) {
                         Line* const live = find(*session);
                         if (live == nullptr || live->verdict || live->opened) {
                           return;
                         }
                         live->awaits_ping = false;
                         if (found) {
                           begin(*live);
                         } else {
                           end_soon(*live, found.error(), {});
                         }
                       });
}

void Switchboard::report_failure(Line& line) {
  Errc code = Errc::peer_lost;
  std::vector<std::string> causes;
  for (const auto& [rails, failure] : line.failures) {
    code = failure.code();
    causes.emplace_back(failure.detail());
  }
  const Peer* const peer = line.trunk ? line.trunk->peer : nullptr;
  if (causes.empty() && peer != nullptr) {
    for (const auto& [rails, pair] : line.trunk->paths.all()) {
      if (!pair.up() && line.pins.local.value_or(pair.local.nid) == pair.local.nid &&
          line.pins.remote.value_or(pair.remote.nid) == pair.remote.nid) {
        code = Errc::unreachable;
        causes.push_back(fmt::format("{} rail {} is down; check its link",
                                     pair.local.up ? "the peer's" : "this node's",
                                     (pair.local.up ? pair.remote : pair.local).nid.to_string()));
      }
    }
  }
  if (causes.empty() && peer != nullptr) {
    std::vector<pmd::RailInfo> ours;
    for (const LocalRail* const rail : parts_.rails.visible(peer->route())) {
      ours.push_back(rail->describe());
    }
    code = Errc::incompatible;
    causes.push_back(fmt::format(
        "none of this node's rails ({}) can reach one of the peer's ({}){}", list_nids(ours),
        list_nids(peer->card().rails),
        line.pins.local || line.pins.remote ? " by the NIDs asked for; choose a pair from these"
                                            : "; give both a net in common with --net"));
  }
  line.verdict = fail(code, "cannot connect to {}: {}", line.entry->endpoint().to_string(),
                      causes.empty() ? "it has gone; connect again" : join(causes, "; "));
  line.dials.clear();
  line.dial_timer.reset();
  line.session->on_worker([reason = *line.verdict](SessionCore& core) { core.abort(reason); });
}

}  // namespace railyard
