#include "discovery/discovery.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/backoff.hpp"
#include "base/descriptors.hpp"
#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "base/units.hpp"
#include "slowpath/background.hpp"

namespace railyard {

Discovery::Discovery(EventLoop& loop, const DiscoverySettings& settings, PeerTable& table,
                     Fd listener, DiscoveryHooks hooks)
    : loop_(loop),
      settings_(settings),
      table_(table),
      hooks_(std::move(hooks)),
      doorway_(loop, std::move(listener), settings.connect_timeout,
               [this](std::string_view magic, Fd socket, const std::string& origin) {
                 on_visitor(magic, std::move(socket), origin);
               }) {}

Peer* Discovery::find(std::uint64_t key) const {
  const auto found = established_.find(key);
  return found == established_.end() ? nullptr : found->second;
}

void Discovery::on_visitor(std::string_view magic, Fd socket, const std::string& address) {
  if (magic.empty()) {
    // Commonly an attempt at a lane that its node gave up.
    log(LogLevel::debug, "dropped a connection from {}: it said nothing", address);
    return;
  }
  if (magic == resume_magic) {
    resume(std::move(socket));
    return;
  }
  if (magic != discovery_magic) {
    if (!hooks_.adopt(magic, std::move(socket))) {
      ++refusals_;
      log(LogLevel::info, "dropped a connection from {}: it does not speak Railyard's protocol",
          address);
    }
    return;
  }
  if (strangers_.size() >= most_waiting_connections()) {
    strangers_.front()->refuse(fail(
        Errc::peer_limit,
        "more peers are connecting at once than the listening node can take with {} descriptors; "
        "connect again, or raise its ulimit -n",
        descriptor_limit()));
  }
  std::array<char, Doorway::magic_size> seen{};
  ::recv(socket.get(), seen.data(), seen.size(), 0);
  set_no_delay(socket);
  Peer& stranger = add(Side::listener, std::move(socket), address, nullptr);
  connections_.at(&stranger).place = strangers_.insert(strangers_.end(), &stranger);
}

void Discovery::resume(Fd socket) {
  std::array<std::byte, Doorway::magic_size + sizeof(ResumeRequest)> opening{};
  ::recv(socket.get(), opening.data(), opening.size(), 0);
  const auto request = load<ResumeRequest>(&opening[Doorway::magic_size]);
  set_no_delay(socket);
  Peer* const peer = find(key_of(request.exchange, Side::listener));
  if (peer == nullptr || !peer->resume(request, socket)) {
    ++refusals_;
    Channel farewell(loop_, std::move(socket), 0, {});
    farewell.send(
        encode_refusal({Errc::unreachable, "it has restarted, or has given this node up"}));
  }
}

Peer& Discovery::add(Side side, Fd socket, std::string address, Dial* dial) {
  PeerObserver& observer = *this;
  auto peer = std::make_unique<Peer>(loop_, settings_, observer, side, std::move(socket),
                                     std::move(address), patience_for(dial));
  Peer& added = *peer;
  connections_[&added] = {std::move(peer), dial};
  return added;
}

Duration Discovery::patience_for(const Dial* dial) const {
  // LNet's operators are used to 30 s for these.
  const bool by_small_nid =
      dial != nullptr && dial->entry->endpoint().efa_nid && !dial->entry->endpoint().host.empty();
  return (by_small_nid ? 3 : 1) * settings_.connect_timeout;
}

void Discovery::ping(const std::shared_ptr<PeerEntry>& entry) {
  Dial& dial = dials_[entry.get()];
  if (!dial.entry) {
    dial.entry = entry;
    dial.expiry = loop_.after(settings_.peer_expiry, [this, &dial] { review_expiry(dial); });
  }
  ++pings_;
  if (std::exchange(dial.awaited, true)) {
    return;
  }
  if (dial.peer != nullptr) {
    ping_again(dial);
  } else {
    dial.timer = loop_.after(dial.not_before - loop_.now(), [this, &dial] { resolve_host(dial); });
  }
}

void Discovery::announce_card() {
  for (const auto& [peer, connection] : connections_) {
    connection.peer->send_card();
  }
}

/// If the channel is lost, the card that follows a resume is the answer.
void Discovery::ping_again(Dial& dial) {
  dial.peer->ping();
  dial.timer = loop_.after(patience_for(&dial), [this, &dial] {
    dial.awaited = false;
    PeerTable::disappoint(
        dial.entry,
        fail(Errc::unreachable,
             "cannot reach {}: no answer within {}; check that it runs, and the network",
             dial.peer->address(), format_duration(patience_for(&dial))));
  });
}

void Discovery::resolve_host(Dial& dial) {
  const auto on_resolved = [this, &dial](Result<std::vector<SocketAddress>> addresses) {
    dial.untried = addresses.value_or(std::vector<SocketAddress>());
    if (addresses) {
      dial_next(dial, Errc::unreachable);
    } else {
      give_up(dial, addresses.error());
    }
  };
  const Endpoint& endpoint = dial.entry->endpoint();
  if (endpoint.host.empty()) {
    dial_large_nid(dial);
    return;
  }
  if (SocketAddress::parse(endpoint.host)) {
    on_resolved(resolve(endpoint.host, endpoint.port));
    return;
  }
  // The dial cannot expire meanwhile, since someone waits for its entry.
  run_in_background([endpoint, on_resolved, inbox = loop_.inbox()] {
    inbox->post([on_resolved, addresses = resolve(endpoint.host, endpoint.port)] {
      on_resolved(addresses);
    });
  });
}

void Discovery::dial_large_nid(Dial& dial) {
  const auto on_done = [this, &dial](Result<Fd> socket) {
    const std::string address = dial.entry->endpoint().to_string();
    if (socket) {
      dial.peer = &add(Side::dialler, std::move(*socket), address, &dial);
    } else {
      const Error& failure = socket.error();
      const bool absent = failure.code() == Errc::peer_lost;
      give_up(dial, fail(absent ? Errc::unreachable : failure.code(), "cannot reach {}: {}{}",
                         address, failure.detail(),
                         absent ? ", and its large NID can change when it restarts" : ""));
    }
    dial.stream.reset();
  };
  if (auto attempt = hooks_.open_stream(*dial.entry->endpoint().efa_nid, on_done)) {
    dial.stream = std::move(*attempt);
  } else {
    on_done(attempt.error());
  }
}

void Discovery::dial_next(Dial& dial, Error last_error) {
  while (!dial.untried.empty()) {
    auto socket = connect_tcp(dial.untried.front());
    dial.untried.erase(dial.untried.begin());
    if (socket) {
      dial.peer =
          &add(Side::dialler, std::move(*socket), dial.entry->endpoint().to_string(), &dial);
      return;
    }
    last_error = socket.error();
  }
  const bool no_node =
      !dial.entry->endpoint().host.empty() &&
      (last_error.code() == Errc::unreachable || last_error.code() == Errc::protocol);
  give_up(dial,
          fail(last_error.code(), "cannot reach {}: {}{}", dial.entry->endpoint().to_string(),
               last_error.detail(),
               no_node ? "; check that a node listens there (--listen), and the firewall" : ""));
}

void Discovery::give_up(Dial& dial, const Error& reason) {
  dial.awaited = false;
  dial.not_before = loop_.now() + backoff(++dial.failures, settings_.reconnect_min,
                                          settings_.reconnect_max, random_value<std::uint64_t>());
  PeerTable::settle(dial.entry, reason);
}

Status Discovery::on_proved(Peer& peer) {
  const char* const which = peer.side() == Side::listener ? "listening" : "connecting";
  if (established_.size() >= settings_.max_peers) {
    return fail(Errc::peer_limit, "the {} node has its limit of {} peers; raise its max-peers",
                which, settings_.max_peers);
  }
  if (const Status spare = check_spare_descriptors(); !spare) {
    return fail(Errc::peer_limit, "the {} node takes no more peers: {}", which,
                spare.error().detail());
  }
  if (peer.side() == Side::listener) {
    strangers_.erase(connections_.at(&peer).place);
  }
  established_[key_of(peer)] = &peer;
  return {};
}

void Discovery::on_card(Peer& peer) {
  Connection& connection = connections_.at(&peer);
  const bool first = !std::exchange(connection.introduced, true);
  if (Dial* const dial = connection.dial) {
    dial->awaited = false;
    dial->failures = 0;
    dial->timer.reset();
    PeerTable::settle(dial->entry, Sighting{peer.card(), peer.handshake().exchange()});
  }
  if (!first && hooks_.on_card) {
    hooks_.on_card(peer);
  }
}

void Discovery::on_signal(Peer& peer, ControlType type, std::uint32_t session) {
  hooks_.on_signal(peer, type, session);
}

void Discovery::on_note(Peer& peer, Bytes note) {
  if (hooks_.on_note) {
    hooks_.on_note(peer, note);
  }
}

void Discovery::on_silence(Peer& peer) {
  if (hooks_.on_silence) {
    hooks_.on_silence(peer);
  }
}

void Discovery::on_end(Peer& peer, const Error& reason) {
  Connection connection = std::move(connections_.extract(&peer).mapped());
  // It is still running; it goes with this task.
  loop_.inbox()->post([ended = std::move(connection.peer)] {});
  Dial* const dial = connection.dial;
  if (dial != nullptr) {
    dial->peer = nullptr;
    dial->timer.reset();
    PeerTable::invalidate(*dial->entry);
  }
  if (peer.established()) {
    established_.erase(key_of(peer));
    hooks_.on_lost(peer, reason);
    // The ping went to a run that has ended; another may have taken its place.
    if (dial != nullptr && dial->awaited) {
      resolve_host(*dial);
    }
  } else if (dial != nullptr) {
    // A node that has answered and refused would say the same at its other addresses.
    dial->untried.resize(reason.code() == Errc::unreachable ? dial->untried.size() : 0);
    dial_next(*dial, reason);
  } else {
    strangers_.erase(connection.place);
    ++refusals_;
    log(reason.code() == Errc::unreachable ? LogLevel::info : LogLevel::warning, "refused {}: {}",
        peer.address(), reason.detail());
  }
}

void Discovery::review_expiry(Dial& dial) {
  if (dial.awaited || !table_.expire(dial.entry)) {
    dial.expiry = loop_.after(settings_.peer_expiry, [this, &dial] { review_expiry(dial); });
    return;
  }
  if (dial.peer != nullptr) {
    dial.peer->end(Errc::closed);
  }
  dials_.erase(dial.entry.get());
}

}  // namespace railyard
