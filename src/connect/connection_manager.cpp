#include "connect/connection_manager.hpp"

#include <algorithm>

#include "base/descriptors.hpp"
#include "base/errors.hpp"
#include "base/log.hpp"
#include "connect/encryption.hpp"
#include "connect/eviction.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

constexpr std::size_t most_lanes = 1024;
// Once a status has this many paths, further peers list only those that a session has wanted.
constexpr std::size_t most_untried_paths = 16384;

}  // namespace

Status ConnectionManager::check_limits() const {
  if (context_.records.size() >= context_.settings.max_sessions) {
    return fail(Errc::peer_limit, "the node has its limit of {} sessions; raise its max-sessions",
                context_.settings.max_sessions);
  }
  if (const Status spare = check_spare_descriptors(); !spare) {
    return fail(Errc::peer_limit, "the node takes no more sessions: {}", spare.error().detail());
  }
  return {};
}

SessionRecord* ConnectionManager::find(const SessionCore& session) {
  const auto found = context_.records.find(&session);
  return found == context_.records.end() ? nullptr : found->second.get();
}

SessionRecord& ConnectionManager::add_record(const SessionRef& session, std::uint16_t peer_worker) {
  return *(context_.records[&*session] =
               std::make_shared<SessionRecord>(context_, session, peer_worker));
}

void ConnectionManager::connect(const SessionRef& session, const std::shared_ptr<PeerEntry>& entry,
                                const Destination& destination) {
  if (!session->status()) {
    return;  // The session has been closed already, and may have been forgotten.
  }
  if (const Status room = check_limits(); !room) {
    session->on_worker([room](SessionCore& core) { core.on_peer_gone(room.error()); });
    return;
  }
  add_record(session, static_cast<std::uint16_t>(destination.worker.value_or(Ticket::any_worker)))
      .connect(entry, destination.filter);
}

Result<pmd::Admission> ConnectionManager::admit(pmd::Rail& entrance, Bytes signed_ticket) {
  Peer* const peer = context_.discovery.find(
      key_of(Ticket::peek(signed_ticket).value_or(Ticket{}).exchange, Side::listener));
  auto ticket = peer != nullptr && peer->side() == Side::listener
                    ? Ticket::verify(signed_ticket, peer->handshake().secret(), Side::dialler)
                    : std::nullopt;
  if (!ticket || !state_of(*peer).use_epoch(ticket->epoch)) {
    context_.discovery.note_refusal();
    return fail(Errc::auth_failed, "the lane's ticket is not from a live discovery; connect again");
  }
  peer->note_answer();
  if (ticket->session == 0) {
    return Error(alive_refusal, "the node is alive");
  }
  LocalRail* const rail = context_.rails.find_for(ticket->acceptor_rail, entrance);
  if (rail == nullptr || !rail->describe().up || rail->describe().leaving) {
    return fail(Errc::unreachable, "the peer's rail is down, or has been removed; see its status");
  }
  if (ticket->in_clear != 0 && !may_go_in_clear(context_.settings, *peer, {rail->describe().nid})) {
    return fail(Errc::unreachable, "the peer takes only encrypted lanes there; connect again");
  }
  const auto keys = lane_keys(*ticket, peer->handshake().secret(), Side::listener);
  const auto record = record_for(*peer, *ticket);
  if (!record) {
    return record.error();
  }
  const std::shared_ptr<SessionHost>& worker = (*record)->worker().host();
  auto port = context_.rails.port(*rail, worker);
  if (!port) {
    log(LogLevel::warning, "refused a lane from {}: {}", peer->address(), port.error().detail());
    return port.error();
  }
  ticket->acceptor_worker = static_cast<std::uint16_t>(worker->index());
  auto on_lane = [this, owner = (*record)->weak_from_this(), accepted = *ticket,
                  port = *port](std::unique_ptr<pmd::Lane> lane) {
    const auto live = owner.lock();
    const LocalRail* const own = context_.rails.find(accepted.acceptor_rail);
    if (live && !live->ending() && own != nullptr) {
      live->peer_state()->paths().ensure(*own, accepted.connector_rail);
      live->add_lane(accepted, {own->id, accepted.connector_rail}, port, std::move(lane));
    }
  };
  auto on_failure = [this, owner = (*record)->weak_from_this(), id = rail->id](const Error& cause) {
    const auto live = owner.lock();
    return live ? explain_failure(*live, id, cause) : cause;
  };
  return pmd::Admission{port->port, ticket->sign(peer->handshake().secret(), Side::listener),
                        std::move(on_lane), keys, std::move(on_failure)};
}

/// A connector takes `no_memory` to be its own NIC's, so the peer's has other codes.
Error ConnectionManager::explain_failure(SessionRecord& record, std::uint16_t rail,
                                         const Error& cause) {
  if (cause.code() != Errc::no_memory) {
    return cause;
  }
  const Errc code = make_room(context_, record, rail) ? Errc::try_again : Errc::peer_limit;
  return fail(code, "{}", cause.detail());
}

/// Whichever of a session's lanes comes first opens it. None can open it a second time.
Result<SessionRecord*> ConnectionManager::record_for(Peer& peer, const Ticket& ticket) {
  const Error closed = fail(Errc::closed, "the peer has closed the session; connect again");
  const std::shared_ptr<PeerState>& state = PeerState::of(context_, peer);
  if (const auto found = state->sessions().find(ticket.session); found != state->sessions().end()) {
    if (found->second->lanes().size() >= most_lanes) {
      return fail(Errc::too_large, "the session has its limit of {} lanes; poll the peer's worker",
                  most_lanes);
    }
    return found->second->ending() ? Result<SessionRecord*>(closed) : found->second;
  }
  const auto index = choose_worker(ticket);
  if (!index) {
    context_.discovery.note_refusal();
    return index.error();
  }
  if (!state->use_session_number(ticket.session)) {
    return closed;
  }
  const SessionRef session = SessionCore::create(context_.workers.at(*index)->host(),
                                                 SessionCore::Role::acceptor, peer.address(), {});
  if (!session->host().loop().mailbox().post([session] { session->join(); })) {
    return Error(Errc::shut_down);
  }
  SessionRecord& record = add_record(session, ticket.connector_worker);
  record.join(state, ticket.session);
  return &record;
}

Result<unsigned> ConnectionManager::choose_worker(const Ticket& ticket) {
  if (refusing_) {
    return fail(Errc::shut_down, "the node is shutting down");
  }
  if (const Status room = check_limits(); !room) {
    return room.error();
  }
  const auto count = static_cast<unsigned>(context_.workers.size());
  if (ticket.acceptor_worker != Ticket::any_worker) {
    if (ticket.acceptor_worker >= count) {
      return fail(Errc::invalid_argument, "the peer has no worker {}; choose one from 0 to {}",
                  ticket.acceptor_worker, count - 1);
    }
    return ticket.acceptor_worker;
  }
  // The workers that run take turns. If none runs yet, the first is the one that will.
  for (unsigned tried = 0; tried < count; ++tried) {
    if (const unsigned index = next_worker_++ % count; context_.workers[index]->running()) {
      return index;
    }
  }
  return 0;
}

void ConnectionManager::forget(const SessionCore& session, bool tell_peer) {
  if (SessionRecord* const record = find(session)) {
    record->leave(tell_peer);
    context_.records.erase(&session);
  }
}

void ConnectionManager::on_node_info(Peer& peer) {
  PeerState& state = state_of(peer);
  state.paths().on_new_node_info();
  state.refresh();
}

void ConnectionManager::on_signal(Peer& peer, ControlType type, std::uint32_t number) {
  PeerState& state = state_of(peer);
  const auto found = state.sessions().find(number);
  if (found == state.sessions().end()) {
    // The signal may have overtaken the session's first lane, which must then open nothing.
    std::ignore = type == ControlType::closed && state.use_session_number(number);
  } else if (type == ControlType::closed) {
    found->second->on_peer_closed();
  } else if (type == ControlType::park) {
    found->second->park();
  } else if (type == ControlType::stalled) {
    found->second->ensure_lane(true);
  } else {
    found->second->on_peer_has_no_lane();
  }
}

LaneEvidence ConnectionManager::lane_evidence(Peer& peer) {
  LaneEvidence evidence = LaneEvidence::gone;
  for (const auto& [ids, pair] : state_of(peer).paths().all()) {
    if (pair.lanes != 0 && pair.local.nid.net.traits().ends_with_process) {
      return LaneEvidence::held;
    }
    evidence = pair.lanes != 0 ? LaneEvidence::inconclusive : evidence;
  }
  return evidence;
}

void ConnectionManager::on_lost(Peer& peer, const Error& reason) {
  if (const auto lost = context_.peers.extract(key_of(peer))) {
    lost.mapped()->on_lost(reason);
  }
}

void ConnectionManager::on_rails_changed() {
  for (const auto& [key, state] : context_.peers) {
    state->refresh();
  }
}

bool ConnectionManager::has_lanes_on(const LocalRail& rail) const {
  return std::ranges::any_of(context_.records, [&rail](const auto& record) {
    return std::ranges::any_of(record.second->lanes(), [&rail](const auto& lane) {
      return lane.second.rails.local == rail.id;
    });
  });
}

std::optional<Health> ConnectionManager::health_of(const LocalRail& rail) const {
  std::optional<Health> best;
  for (const auto& [key, state] : context_.peers) {
    for (const auto& [ids, pair] : state->paths().all()) {
      // A pair that is down at the peer, or that nobody probes, says nothing about this end.
      if (ids.local == rail.id && pair.tried && pair.remote.up && !state->sessions().empty() &&
          (!best || best->score() < pair.health.score())) {
        best = pair.health;
      }
    }
  }
  return best;
}

std::vector<NodeStatus::Peer> ConnectionManager::status_of_peers() {
  std::vector<NodeStatus::Peer> peers;
  std::size_t paths = 0;
  for (const auto& [key, peer] : context_.discovery.peers()) {
    if (peer->established()) {
      paths += peers.emplace_back(state_of(*peer).status(paths < most_untried_paths)).paths.size();
    }
  }
  std::ranges::sort(peers, {}, &NodeStatus::Peer::address);
  return peers;
}

std::vector<NodeStatus::Lane> ConnectionManager::status_of_lanes() const {
  std::vector<std::pair<const SessionRecord*, const SessionRecord::Lane*>> open;
  for (const auto& [session, record] : context_.records) {
    for (const auto& [id, lane] : record->lanes()) {
      open.emplace_back(record.get(), &lane);
    }
  }
  std::ranges::sort(open, {}, [](const auto& lane) { return lane.second->id; });
  open.resize(std::min(open.size(), NodeStatus::max_listed_lanes));

  std::vector<NodeStatus::Lane> lanes;
  lanes.reserve(open.size());
  for (const auto& [record, lane] : open) {
    lanes.push_back(record->status_of(*lane));
  }
  return lanes;
}

}  // namespace railyard
