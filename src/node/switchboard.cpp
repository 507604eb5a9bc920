#include "node/switchboard.hpp"

#include "base/errors.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// A lane's last frames, and its own word of why it ended, may be just behind the end of discovery.
constexpr auto grace_for_lanes = std::chrono::milliseconds(200);

}  // namespace

Status Switchboard::check_limits() const {
  if (lines_.size() >= parts_.settings.max_sessions) {
    return fail(Errc::peer_limit, "the node has its limit of {} sessions; raise its max-sessions",
                parts_.settings.max_sessions);
  }
  return {};
}

Switchboard::Line* Switchboard::find(std::uint64_t peer_key, std::uint32_t number) {
  const auto trunk = trunks_.find(peer_key);
  if (trunk == trunks_.end() || !trunk->second.sessions.contains(number)) {
    return nullptr;
  }
  return &lines_.at(trunk->second.sessions.at(number));
}

Result<pmd::Admission> Switchboard::admit(pmd::Rail& rail, Bytes signed_ticket) {
  const std::uint64_t key =
      key_of(Ticket::peek(signed_ticket).value_or(Ticket{}).exchange, Side::listener);
  const Peer* const peer = parts_.discovery.find(key);
  auto ticket = peer != nullptr && peer->side() == Side::listener
                    ? Ticket::verify(signed_ticket, peer->handshake().secret(), Side::dialler)
                    : std::nullopt;
  if (!ticket || !trunks_[key].epochs.use(ticket->epoch)) {
    parts_.discovery.note_refusal();
    return fail(Errc::auth_failed, "the lane's ticket is not from a live discovery; connect again");
  }
  const Line* const line = find(key, ticket->session);
  if (ticket->session != ticket->epoch && line == nullptr) {
    return fail(Errc::closed, "the peer has closed the session; connect again");
  }
  const auto index = choose_worker(*ticket, line);
  if (!index) {
    parts_.discovery.note_refusal();
    return index.error();
  }
  const WorkerCore& worker = *parts_.workers.at(*index);
  auto port =
      parts_.rails.port(parts_.rails.index_of(rail), worker.host(), worker.lcore().numa_node);
  if (!port) {
    log(LogLevel::warning, "refused a lane from {}: {}", peer->address(), port.error().detail());
    return port.error();
  }
  ticket->acceptor_worker = static_cast<std::uint16_t>(*index);
  return pmd::Admission{port->port, ticket->sign(peer->handshake().secret(), Side::listener),
                        [this, accepted = *ticket, port = *port](std::unique_ptr<pmd::Lane> lane) {
                          on_accepted(accepted, port, std::move(lane));
                        }};
}

Result<unsigned> Switchboard::choose_worker(const Ticket& ticket, const Line* line) {
  if (line != nullptr) {
    return line->session->host().index();
  }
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

void Switchboard::on_accepted(const Ticket& ticket, const RailPort& port,
                              std::unique_ptr<pmd::Lane> lane) {
  const std::uint64_t key = key_of(ticket.exchange, Side::listener);
  const Peer* const peer = parts_.discovery.find(key);
  Line* line = find(key, ticket.session);
  if (peer == nullptr || (line == nullptr && ticket.session != ticket.epoch)) {
    return;
  }
  if (line == nullptr) {
    const SessionRef session =
        SessionCore::create(parts_.workers.at(ticket.acceptor_worker)->host(),
                            SessionCore::Role::acceptor, peer->address(), {});
    if (!session->host().loop().mailbox().post([session] { session->join(); })) {
      return;
    }
    line = &(lines_[&*session] = {session, key, ticket.session, ticket.connector_worker});
    trunks_[key].sessions[ticket.session] = &*session;
  }
  const auto& rails = peer->card().rails;
  hand_over(*line, *peer, port, std::move(lane),
            ticket.connector_rail < rails.size() ? &rails[ticket.connector_rail] : nullptr);
}

void Switchboard::hand_over(const Line& line, const Peer& peer, const RailPort& port,
                            std::unique_ptr<pmd::Lane> lane, const pmd::RailInfo* peer_rail) const {
  const NodeCard& card = peer.card();
  const Nid nid = parts_.rails.at(port.rail).describe().nid;
  SessionHost& host = line.session->host();
  LaneBinding binding{
      .port = port,
      .lane = std::move(lane),
      .info = {peer.address(), card.incarnation, line.peer_worker, card.workers, nid.to_string(),
               peer_rail != nullptr ? peer_rail->nid.to_string() : "",
               std::string(nid.net.driver())},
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

void Switchboard::reopen(const SessionCore& session) {
  const auto found = lines_.find(&session);
  if (found == lines_.end()) {
    return;
  }
  Line& line = found->second;
  if (line.entry) {
    dial(line);
  } else if (Peer* const peer = parts_.discovery.find(line.peer_key)) {
    // Only the side that connected is known to be able to.
    peer->signal(ControlType::reopen, line.number);
  }
}

void Switchboard::forget(const SessionCore& session, bool tell_peer) {
  const auto node = lines_.extract(&session);
  Peer* const peer = node.empty() ? nullptr : parts_.discovery.find(node.mapped().peer_key);
  if (peer != nullptr && node.mapped().number != 0) {
    trunks_[key_of(*peer)].sessions.erase(node.mapped().number);
    if (tell_peer) {
      peer->signal(ControlType::closed, node.mapped().number);
    }
  }
}

void Switchboard::on_signal(Peer& peer, ControlType type, std::uint32_t number) {
  Line* const line = find(key_of(peer), number);
  if (line != nullptr && type == ControlType::closed) {
    const Error reason = fail(Errc::closed, "{} ended the session; connect again", peer.address());
    line->attempt.reset();
    line->timer =
        parts_.loop.after(grace_for_lanes, [line, reason] { end(line->session, reason); });
  } else if (line != nullptr && line->entry) {
    // Through the worker, which knows whether it has asked for a lane itself.
    line->session->on_worker([](SessionCore& core) { core.wake(); });
  }
}

void Switchboard::on_lost(Peer& peer, const Error& reason) {
  const auto trunk = trunks_.extract(key_of(peer));
  if (trunk.empty()) {
    return;
  }
  const Error lost =
      fail(Errc::peer_lost, "lost {}: {}; check that it is running, and connect again",
           peer.address(), reason.detail());
  const bool silent = reason.code() == Errc::peer_lost;
  for (const auto& [number, session] : trunk.mapped().sessions) {
    Line& line = lines_.at(session);
    line.attempt.reset();
    line.timer = parts_.loop.after(silent ? Duration{} : grace_for_lanes,
                                   [&line, lost] { end(line.session, lost); });
  }
}

std::size_t Switchboard::sessions_with(const Peer& peer) const {
  const auto trunk = trunks_.find(key_of(peer));
  return trunk == trunks_.end() ? 0 : trunk->second.sessions.size();
}

}  // namespace railyard
