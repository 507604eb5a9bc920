// The switchboard's side of a session that this node opens: each pair of rails is tried in turn.

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "node/switchboard.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

/// Whether the node itself said no, so that another rail would fare no better.
bool is_final(const Error& error) {
  const Errc code = error.code();
  return code == Errc::invalid_argument || code == Errc::peer_limit || code == Errc::shut_down ||
         code == Errc::closed;
}

}  // namespace

void Switchboard::connect(const SessionRef& session, const std::shared_ptr<PeerEntry>& entry,
                          std::optional<unsigned> peer_worker) {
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
  line.peer_worker = static_cast<std::uint16_t>(peer_worker.value_or(Ticket::any_worker));
  dial(line);
}

void Switchboard::dial(Line& line) {
  if (line.number == 0) {
    line.peer_key = key_of(line.entry->sighting().value_or(Sighting{}).exchange, Side::dialler);
  }
  line.failures.clear();
  if (const Peer* const peer = parts_.discovery.find(line.peer_key)) {
    line.card = peer->card();
    auto pairs = parts_.rails.pairs_with(line.card, peer->route());
    line.untried = pairs.value_or(std::vector<RailPair>());
    if (!pairs) {
      line.failures.push_back(pairs.error());
    }
  }
  try_next(line);
}

void Switchboard::try_next(Line& line) {
  line.attempt.reset();
  Peer* const peer = parts_.discovery.find(line.peer_key);
  while (peer != nullptr && !line.untried.empty()) {
    const RailPair pair = line.untried.front();
    line.untried.erase(line.untried.begin());
    const Status begun = attempt(line, *peer, pair);
    if (begun) {
      return;
    }
    line.failures.push_back(begun.error());
  }
  give_up(line);
}

Status Switchboard::attempt(Line& line, Peer& peer, const RailPair& pair) {
  const WorkerCore& worker = *parts_.workers.at(line.session->host().index());
  const auto port = parts_.rails.port(pair.local, worker.host(), worker.lcore().numa_node);
  if (!port) {
    return port.error();
  }
  const auto shown = parts_.rails.visible(peer.route());
  const std::uint32_t epoch = ++trunks_[line.peer_key].last_epoch;
  const Ticket ticket{.connector_worker = static_cast<std::uint16_t>(worker.host()->index()),
                      .acceptor_worker = line.peer_worker,
                      .connector_rail = static_cast<std::uint16_t>(
                          std::ranges::find(shown, pair.local) - shown.begin()),
                      .exchange = peer.handshake().exchange(),
                      .epoch = epoch,
                      .session = line.number != 0 ? line.number : epoch};
  const auto on_done = [this, &line, ticket, pair,
                        port = *port](Result<pmd::Connection> connection) {
    on_connected(line, ticket, pair, port, std::move(connection));
  };
  const Duration patience = parts_.settings.discovery.connect_timeout;
  line.timer = parts_.loop.after(patience, [on_done, patience] {
    on_done(fail(Errc::unreachable, "no answer within {}", format_duration(patience)));
  });
  line.attempt = parts_.rails.at(pair.local)
                     .connect(port->port, line.card.rails.at(pair.remote), peer.route(),
                              ticket.sign(peer.handshake().secret(), Side::dialler), on_done);
  return {};
}

/// The arguments belong to the attempt, so that is ended last.
void Switchboard::on_connected(Line& line, Ticket ticket, RailPair pair, const RailPort& port,
                               Result<pmd::Connection> connection) {
  line.timer.reset();
  const Peer* const peer = parts_.discovery.find(line.peer_key);
  const pmd::RailInfo& remote = line.card.rails.at(pair.remote);
  const auto answer =
      connection && peer != nullptr
          ? Ticket::verify(connection->ticket, peer->handshake().secret(), Side::listener)
          : std::nullopt;
  if (!answer || answer->epoch != ticket.epoch) {
    const Error cause = connection
                            ? Error(Errc::auth_failed, "its ticket is not from this discovery")
                            : connection.error();
    line.failures.push_back(fail(cause.code(), "{}: {}", remote.nid.to_string(), cause.detail()));
    line.untried.resize(is_final(cause) ? 0 : line.untried.size());
    try_next(line);
    return;
  }
  for (const Error& failure : line.failures) {
    log(LogLevel::warning, "fell back to {} for {}: {}", remote.nid.to_string(), peer->address(),
        failure.detail());
  }
  line.number = ticket.session;
  line.peer_worker = answer->acceptor_worker;
  trunks_[line.peer_key].sessions[line.number] = &*line.session;
  hand_over(line, *peer, port, std::move(connection->lane), &remote);
  line.card = {};
  line.untried = {};
  line.attempt.reset();
}

void Switchboard::give_up(Line& line) {
  const bool refused = !line.failures.empty() && is_final(line.failures.back());
  if (line.number == 0 && !refused && !std::exchange(line.refreshed, true)) {
    // What the table knew may be out of date: the peer may have restarted, or a port come up.
    parts_.table.look_up(line.entry->endpoint(), PeerTable::Age::fresh,
                         [this, session = line.session](const auto&, const Status& found) {
                           if (!found) {
                             end(session, found.error());
                           } else if (lines_.contains(&*session)) {
                             on_refreshed(lines_.at(&*session));
                           }
                         });
    return;
  }
  report_failure(line);
}

void Switchboard::on_refreshed(Line& line) {
  if (line.entry->sighting().value_or(Sighting{}).card.encode() == line.card.encode() &&
      parts_.discovery.find(line.peer_key) != nullptr) {
    report_failure(line);
  } else {
    dial(line);
  }
}

void Switchboard::report_failure(const Line& line) {
  std::vector<std::string> causes;
  causes.reserve(line.failures.size());
  for (const Error& failure : line.failures) {
    causes.emplace_back(failure.detail());
  }
  line.session->on_worker(
      [reason = fail(line.failures.empty() ? Errc::peer_lost : line.failures.back().code(),
                     "cannot connect to {}: {}", line.entry->endpoint().to_string(),
                     causes.empty() ? "it has gone; connect again" : join(causes, "; "))](
          SessionCore& core) { core.abort(reason); });
}

}  // namespace railyard
