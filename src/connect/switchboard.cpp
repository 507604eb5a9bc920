#include "connect/switchboard.hpp"

#include <algorithm>

#include "base/descriptors.hpp"
#include "base/errors.hpp"
#include "monitor/figures.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// A lane's last frames, and its own word of why it ended, may be just behind the end of discovery.
constexpr auto grace_for_lanes = std::chrono::milliseconds(200);
constexpr std::size_t most_lanes = 1024;

}  // namespace

Status Switchboard::check_limits() const {
  if (lines_.size() >= parts_.settings.max_sessions) {
    return fail(Errc::peer_limit, "the node has its limit of {} sessions; raise its max-sessions",
                parts_.settings.max_sessions);
  }
  if (const Status spare = check_spare_descriptors(); !spare) {
    return fail(Errc::peer_limit, "the node takes no more sessions: {}", spare.error().detail());
  }
  return {};
}

Switchboard::Line* Switchboard::find(const SessionCore& session) {
  const auto found = lines_.find(&session);
  return found == lines_.end() ? nullptr : &found->second;
}

const std::shared_ptr<Switchboard::Trunk>& Switchboard::trunk_of(Peer& peer) {
  std::shared_ptr<Trunk>& trunk = trunks_[key_of(peer)];
  if (!trunk) {
    trunk = std::make_shared<Trunk>();
    trunk->peer = &peer;
    trunk->id = ++last_peer_id_;
    refresh(*trunk);
  }
  return trunk;
}

Result<pmd::Admission> Switchboard::admit(pmd::Rail& entrance, Bytes signed_ticket) {
  Peer* const peer = parts_.discovery.find(
      key_of(Ticket::peek(signed_ticket).value_or(Ticket{}).exchange, Side::listener));
  auto ticket = peer != nullptr && peer->side() == Side::listener
                    ? Ticket::verify(signed_ticket, peer->handshake().secret(), Side::dialler)
                    : std::nullopt;
  if (!ticket || !trunk_of(*peer)->epochs.use(ticket->epoch)) {
    parts_.discovery.note_refusal();
    return fail(Errc::auth_failed, "the lane's ticket is not from a live discovery; connect again");
  }
  peer->heard()->store(true);
  if (ticket->session == 0) {
    return Error(alive_refusal, "the node is alive");
  }
  LocalRail* const rail = parts_.rails.find_for(ticket->acceptor_rail, entrance);
  if (rail == nullptr || !rail->describe().up || rail->describe().leaving) {
    return fail(Errc::unreachable, "the peer's rail is down, or has been removed; see its status");
  }
  const auto line = line_for(trunk_of(*peer), *ticket);
  if (!line) {
    return line.error();
  }
  const SessionRef session = (*line)->session;
  auto port = parts_.rails.port(*rail, parts_.workers.at(session->host().index())->host());
  if (!port) {
    log(LogLevel::warning, "refused a lane from {}: {}", peer->address(), port.error().detail());
    return port.error();
  }
  ticket->acceptor_worker = static_cast<std::uint16_t>(session->host().index());
  auto on_lane = [this, session, accepted = *ticket,
                  port = *port](std::unique_ptr<pmd::Lane> lane) {
    Line* const live = find(*session);
    const LocalRail* const own = parts_.rails.find(accepted.acceptor_rail);
    if (live != nullptr && !live->verdict && own != nullptr) {
      live->trunk->paths.ensure(*own, accepted.connector_rail);
      hand_over(*live, accepted, {own->id, accepted.connector_rail}, port, std::move(lane));
    }
  };
  return pmd::Admission{port->port, ticket->sign(peer->handshake().secret(), Side::listener),
                        std::move(on_lane)};
}

/// Whichever of a session's lanes comes first opens it. None can open it a second time.
Result<Switchboard::Line*> Switchboard::line_for(const std::shared_ptr<Trunk>& trunk,
                                                 const Ticket& ticket) {
  const Error closed = fail(Errc::closed, "the peer has closed the session; connect again");
  if (const auto found = trunk->lines.find(ticket.session); found != trunk->lines.end()) {
    if (found->second->lanes.size() >= most_lanes) {
      return fail(Errc::too_large, "the session has its limit of {} lanes; poll the peer's worker",
                  most_lanes);
    }
    return found->second->verdict ? Result<Line*>(closed) : found->second;
  }
  const auto index = choose_worker(ticket);
  if (!index) {
    parts_.discovery.note_refusal();
    return index.error();
  }
  if (!trunk->sessions.use(ticket.session)) {
    return closed;
  }
  const SessionRef session = SessionCore::create(
      parts_.workers.at(*index)->host(), SessionCore::Role::acceptor, trunk->peer->address(), {});
  if (!session->host().loop().mailbox().post([session] { session->join(); })) {
    return Error(Errc::shut_down);
  }
  Line& line = lines_[&*session] = {session, trunk, ticket.session, ticket.connector_worker};
  return trunk->lines[ticket.session] = &line;
}

Result<unsigned> Switchboard::choose_worker(const Ticket& ticket) {
  if (refusing_) {
    return fail(Errc::shut_down, "the node is shutting down");
  }
  if (const Status room = check_limits(); !room) {
    return room.error();
  }
  const auto count = static_cast<unsigned>(parts_.workers.size());
  if (ticket.acceptor_worker != Ticket::any_worker) {
    if (ticket.acceptor_worker >= count) {
      return fail(Errc::invalid_argument, "the peer has no worker {}; choose one from 0 to {}",
                  ticket.acceptor_worker, count - 1);
    }
    return ticket.acceptor_worker;
  }
  // In turn, among those that run; if none does yet, the first is the one that will.
  for (unsigned tried = 0; tried < count; ++tried) {
    if (const unsigned index = next_worker_++ % count; parts_.workers[index]->running()) {
      return index;
    }
  }
  return 0;
}

void Switchboard::hand_over(Line& line, const Ticket& ticket, RailPair rails, const RailPort& port,
                            std::unique_ptr<pmd::Lane> lane) {
  const Peer& peer = *line.trunk->peer;
  const NodeCard& card = peer.card();
  Pair& pair = *line.trunk->paths.find(rails);
  pair.tried = pair.revived = pair.remote.up = true;
  pair.last_refusal.reset();
  line.refusals.erase(rails);
  ++pair.lanes;
  SessionHost& host = line.session->host();
  const auto counters =
      CounterSum::open_lane({parts_.rails.find(rails.local)->counters, line.trunk->counters,
                             parts_.workers.at(host.index())->counters()},
                            parts_.loop.inbox());
  line.lanes[ticket.epoch] = {rails, pair.orders(), ++last_lane_id_, counters};
  SessionInfo info{peer.address(),
                   card.incarnation,
                   line.peer_worker,
                   card.workers,
                   pair.local.nid.to_string(),
                   pair.remote.nid.to_string(),
                   std::string(pair.local.nid.net.driver())};
  LaneBinding binding{
      .id = ticket.epoch,
      .port = port,
      .lane = std::move(lane),
      .counters = counters,
      .orders = pair.orders(),
      .order = std::uint32_t{ticket.connector_rail} << 16U | ticket.acceptor_rail,
      .turn = static_cast<std::uint32_t>(ticket.exchange >> 48U) + ticket.session,
      .info = std::move(info),
      .checksums = card.checksums || parts_.settings.checksums,
      .peer_restarted = line.entry && line.entry->restarted_for(host.index(), card.incarnation),
      .peer_max_message_size = card.max_message_size,
      .heard = peer.heard()};
  host.loop().mailbox().post([session = line.session, binding = std::move(binding)]() mutable {
    session->attach(std::move(binding));
  });
}

void Switchboard::end(const SessionRef& session, const Error& reason) {
  session->on_worker([reason](SessionCore& core) { core.on_peer_gone(reason); });
}

void Switchboard::end_soon(Line& line, const Error& reason, Duration grace) {
  if (line.verdict) {
    return;
  }
  line.verdict = reason;
  line.dials.clear();
  line.dial_timer.reset();
  line.end_timer = parts_.loop.after(line.lanes.empty() ? Duration{} : grace,
                                     [&line] { end(line.session, *line.verdict); });
}

void Switchboard::end_as_closed(Line& line) {
  // Both sides have waited for a lane in vain, and the peer gave up a moment sooner.
  if (!line.verdict && line.need != Line::Need::none && line.lanes.empty() &&
      parts_.loop.now() >= line.needy_since + parts_.settings.discovery.peer_timeout) {
    end_for_want_of_lanes(line);
    return;
  }
  end_soon(line,
           fail(Errc::closed, "{} ended the session; connect again", line.trunk->peer->address()),
           grace_for_lanes);
}

void Switchboard::unplug(Line& line) {
  if (const auto trunk = std::exchange(line.trunk, {})) {
    trunk->lines.erase(line.number);
    for (const auto& [id, lane] : std::exchange(line.lanes, {})) {
      --trunk->paths.find(lane.rails)->lanes;
    }
  }
}

void Switchboard::forget(const SessionCore& session, bool tell_peer) {
  Line* const line = find(session);
  if (line == nullptr) {
    return;
  }
  if (tell_peer && line->trunk && line->trunk->peer != nullptr) {
    line->trunk->peer->signal(ControlType::closed, line->number);
  }
  unplug(*line);
  lines_.erase(&session);
}

void Switchboard::on_signal(Peer& peer, ControlType type, std::uint32_t number) {
  Trunk& trunk = *trunk_of(peer);
  const auto found = trunk.lines.find(number);
  if (found == trunk.lines.end()) {
    // This may have overtaken the session's first lane.
    std::ignore = type == ControlType::closed && trunk.sessions.use(number);
  } else if (type == ControlType::closed) {
    end_as_closed(*found->second);
  } else {
    on_peer_has_no_lane(*found->second);
  }
}

void Switchboard::on_lost(Peer& peer, const Error& reason) {
  const auto node = trunks_.extract(key_of(peer));
  if (node.empty()) {
    return;
  }
  Trunk& trunk = *node.mapped();
  trunk.peer = nullptr;
  trunk.probes.clear();
  const Error lost =
      fail(Errc::peer_lost, "lost {}: {}; check that it is running, and connect again",
           peer.address(), reason.detail());
  const bool silent = reason.code() == Errc::peer_lost;
  for (const auto& [number, line] : std::exchange(trunk.lines, {})) {
    if (line->entry && !line->opened && (!line->refreshed || line->awaits_ping) && !silent) {
      give_up(*line);  // Another run may have taken its place.
    } else {
      end_soon(*line, lost, silent ? Duration{} : grace_for_lanes);
    }
  }
}

bool Switchboard::has_lanes_on(const LocalRail& rail) const {
  return std::ranges::any_of(lines_, [&rail](const auto& line) {
    return std::ranges::any_of(line.second.lanes, [&rail](const auto& lane) {
      return lane.second.rails.local == rail.id;
    });
  });
}

std::optional<Health> Switchboard::health_of(const LocalRail& rail) const {
  std::optional<Health> best;
  for (const auto& [key, trunk] : trunks_) {
    for (const auto& [ids, pair] : trunk->paths.all()) {
      // What the peer says is down, or nobody probes, says nothing about this end.
      if (ids.local == rail.id && pair.tried && pair.remote.up && !trunk->lines.empty() &&
          (!best || best->score() < pair.health.score())) {
        best = pair.health;
      }
    }
  }
  return best;
}

NodeStatus::Peer Switchboard::status_of(Peer& peer) {
  const Trunk& trunk = *trunk_of(peer);
  NodeStatus::Peer status;
  trunk.counters->read(status);
  status.id = trunk.id;
  status.address = peer.address();
  status.name = peer.card().name;
  status.incarnation = peer.card().incarnation;
  status.sessions = static_cast<unsigned>(trunk.lines.size());
  trunk.paths.describe(peer.card(), status);
  return status;
}

std::vector<NodeStatus::Lane> Switchboard::status_of_lanes() const {
  std::vector<std::pair<const Line*, const LaneRecord*>> open;
  for (const auto& [session, line] : lines_) {
    for (const auto& [id, record] : line.lanes) {
      open.emplace_back(&line, &record);
    }
  }
  std::ranges::sort(open, {}, [](const auto& lane) { return lane.second->id; });
  open.resize(std::min(open.size(), NodeStatus::max_listed_lanes));

  std::vector<NodeStatus::Lane> lanes;
  for (const auto& [line, record] : open) {
    const Pair& pair = *line->trunk->paths.find(record->rails);
    const char* const serving = record->first_answer ? "up" : "opening";
    NodeStatus::Lane& lane = lanes.emplace_back();
    add_lane(lane, *record->counters);
    lane.id = record->id;
    lane.peer = line->trunk->id;
    lane.worker = line->session->host().index();
    lane.local_nid = pair.local.nid.to_string();
    lane.peer_nid = pair.remote.nid.to_string();
    lane.driver = pair.local.nid.net.driver();
    lane.state = record->orders.duty == LaneOrders::Duty::serve ? serving : "closing";
  }
  return lanes;
}

}  // namespace railyard
