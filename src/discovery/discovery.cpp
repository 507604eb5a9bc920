#include "discovery/discovery.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/backoff.hpp"
#include "base/descriptors.hpp"
#include "base/errors.hpp"
#include "base/interfaces.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "base/units.hpp"
#include "slowpath/background.hpp"

namespace railyard {
namespace {

// How often to ask a load balancer for another replica, when it has chosen one that is down.
constexpr unsigned most_hang_ups = 16;
// A node that hangs up after its hello is crowded, and would stay so if all came back at once.
constexpr Duration shortest_pause_when_crowded = std::chrono::milliseconds(10);
constexpr Duration longest_pause_when_crowded = std::chrono::milliseconds(500);

}  // namespace

Discovery::Discovery(EventLoop& loop, const DiscoverySettings& settings, PeerTable& table,
                     Fd listener, DiscoveryHooks hooks)
    : loop_(loop),
      settings_(settings),
      table_(table),
      hooks_(std::move(hooks)),
      listener_(loop, std::move(listener), settings.connect_timeout,
                [this](std::string_view magic, Fd socket, const std::string& origin) {
                  on_connection(magic, std::move(socket), origin);
                }) {}

Peer* Discovery::find(std::uint64_t key) const {
  const auto found = established_.find(key);
  return found == established_.end() ? nullptr : found->second;
}

Peer* Discovery::find_dialler(std::uint64_t exchange) {
  Peer* const peer = find(key_of(exchange, Side::listener));
  return peer != nullptr && peer->side() == Side::listener ? peer : nullptr;
}

void Discovery::on_connection(std::string_view magic, Fd socket, const std::string& address) {
  if (magic.empty()) {
    // This is commonly an attempt at a lane that its node gave up.
    log(LogLevel::debug, "dropped a connection from {}: it said nothing", address);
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
  if (unproved_.size() >= most_waiting_connections()) {
    unproved_.front()->refuse(fail(
        Errc::peer_limit,
        "more peers are connecting at once than the listening node can take with {} descriptors; "
        "connect again, or raise its ulimit -n",
        descriptor_limit()));
  }
  std::array<char, DiscoveryListener::magic_size> seen{};
  ::recv(socket.get(), seen.data(), seen.size(), 0);
  set_no_delay(socket);
  Peer& unproved = add(Side::listener, std::move(socket), address, nullptr);
  connections_.at(&unproved).place = unproved_.insert(unproved_.end(), &unproved);
}

Peer& Discovery::add(Side side, Fd socket, std::string address, Target* target) {
  PeerObserver& observer = *this;
  auto peer = std::make_unique<Peer>(loop_, settings_, observer, side, std::move(socket),
                                     std::move(address), timeout_for(target));
  Peer& added = *peer;
  connections_[&added] = {std::move(peer), target};
  return added;
}

Duration Discovery::timeout_for(const Target* target) const {
  // LNet's operators are used to 30 s for a small NID.
  const bool by_small_nid = target != nullptr && target->entry->endpoint().efa_nid &&
                            !target->entry->endpoint().host.empty();
  return (by_small_nid ? 3 : 1) * settings_.connect_timeout;
}

void Discovery::ping(const std::shared_ptr<PeerEntry>& entry) {
  Target& target = targets_[entry.get()];
  if (!target.entry) {
    target.entry = entry;
    target.expiry = loop_.after(settings_.peer_expiry, [this, &target] { review_expiry(target); });
  }
  ++pings_;
  if (std::exchange(target.awaited, true)) {
    return;
  }
  if (target.peer != nullptr) {
    ping_again(target);
  } else {
    back_off(target);
  }
}

/// Each dial waits for the handshakes that are under way, so that its own time limit does not run
/// while this node is too busy for it. The target cannot expire, since it is awaited.
void Discovery::queue_dial(Target& target) {
  to_dial_.push_back(&target);
  if (to_dial_.size() == 1) {
    defer_next_dial();
  }
}

void Discovery::defer_next_dial() {
  next_dial_ = loop_.defer(loop_.now(), [this] {
    Target& target = *to_dial_.front();
    to_dial_.pop_front();
    if (!to_dial_.empty()) {
      defer_next_dial();
    }
    resolve_host(target);
  });
}

void Discovery::on_keys_changed() {
  for (const auto& [peer, connection] : connections_) {
    connection.peer->on_keys_changed();
  }
}

/// It waits in steps, since an urgent look-up may join those who wait at any time.
void Discovery::back_off(Target& target) {
  constexpr Duration step = std::chrono::milliseconds(100);
  target.timer = loop_.after(std::min(target.not_before - loop_.now(), step), [this, &target] {
    if (target.entry->is_urgent() || loop_.now() >= target.not_before) {
      queue_dial(target);
    } else {
      back_off(target);
    }
  });
}

void Discovery::announce_node_info() {
  for (const auto& [peer, connection] : connections_) {
    connection.peer->send_node_info();
  }
}

/// If the channel is lost, the node info that follows a resume is the answer.
void Discovery::ping_again(Target& target) {
  target.peer->ping();
  target.timer = loop_.after(timeout_for(&target), [this, &target] {
    target.awaited = false;
    PeerTable::fail_waiters(
        target.entry,
        fail(Errc::unreachable,
             "cannot reach {}: no answer within {}; check that it runs, and the network",
             target.peer->address(), format_duration(timeout_for(&target))));
  });
}

void Discovery::resolve_host(Target& target) {
  const auto on_resolved = [this, &target](Result<std::vector<SocketAddress>> addresses) {
    if (!addresses) {
      give_up(target, addresses.error());
      return;
    }
    target.hang_ups = 0;
    target.untried.clear();
    for (const SocketAddress& address : *addresses) {
      target.untried.push_back({address});
    }
    dial(target);
  };
  const Endpoint& endpoint = target.entry->endpoint();
  if (endpoint.host.empty()) {
    dial_large_nid(target);
    return;
  }
  if (SocketAddress::parse(endpoint.host)) {
    on_resolved(resolve(endpoint.host, endpoint.port));
    return;
  }
  // The target cannot expire meanwhile, since someone waits for its entry.
  run_in_background([endpoint, on_resolved, inbox = loop_.inbox()] {
    inbox->post([on_resolved, addresses = resolve(endpoint.host, endpoint.port)] {
      on_resolved(addresses);
    });
  });
}

void Discovery::dial_large_nid(Target& target) {
  const auto on_done = [this, &target](Result<Fd> socket) {
    const std::string address = target.entry->endpoint().to_string();
    if (socket) {
      target.peer = &add(Side::dialler, std::move(*socket), address, &target);
    } else {
      const Error& failure = socket.error();
      const bool absent = failure.code() == Errc::peer_lost;
      give_up(target, fail(absent ? Errc::unreachable : failure.code(), "cannot reach {}: {}{}",
                           address, failure.detail(),
                           absent ? ", and its large NID can change when it restarts" : ""));
    }
    target.stream.reset();
  };
  if (auto attempt = hooks_.open_stream(*target.entry->endpoint().efa_nid, on_done)) {
    target.stream = std::move(*attempt);
  } else {
    on_done(attempt.error());
  }
}

void Discovery::dial(Target& target) {
  target.dialler = std::make_unique<Dialler>(loop_, target.untried, Dialler::usual_head_start,
                                             [this, &target](Result<Fd> socket, std::size_t way) {
                                               on_dialled(target, std::move(socket), way);
                                             });
  target.widening =
      loop_.after(Dialler::usual_head_start, [&target] { add_ways_by_siblings(target); });
  target.timer = loop_.after(timeout_for(&target), [this, &target] {
    on_dialled(
        target,
        fail(Errc::unreachable, "no answer within {}", format_duration(timeout_for(&target))), 0);
  });
}

/// Of several interfaces in one subnet the kernel always takes the same, even if it is unplugged.
void Discovery::add_ways_by_siblings(Target& target) {
  const std::vector<Interface> all = list_interfaces();
  for (const Dialler::Way& usual : std::vector(target.untried)) {
    const auto hop = usual.interface == 0 ? next_hop(usual.to) : std::nullopt;
    const auto used = std::ranges::find_if(
        all, [&hop](const Interface& interface) { return hop && interface.has(hop->source); });
    if (used == all.end()) {
      continue;
    }
    for (const Interface& sibling : siblings_of(*used, all)) {
      target.dialler->add(target.untried.emplace_back(usual.to, sibling.address, sibling.index));
    }
  }
}

void Discovery::on_dialled(Target& target, Result<Fd> socket, std::size_t way) {
  target.dialler.reset();
  target.widening.reset();
  target.timer.reset();
  if (!socket) {
    give_up_dialling(target, socket.error());
    return;
  }
  target.last_way = target.untried.at(way);
  std::erase_if(target.untried, [&target](const Dialler::Way& other) {
    return other.to.same_host(target.last_way.to);
  });
  target.peer =
      &add(Side::dialler, std::move(*socket), target.entry->endpoint().to_string(), &target);
}

void Discovery::on_handshake_failed(Target& target, const Peer& peer, const Error& reason) {
  if (peer.hung_up() && target.last_way.to.family() != AF_UNSPEC &&
      ++target.hang_ups <= most_hang_ups) {
    target.untried.push_back(target.last_way);
  }
  // A node that has answered and refused would say the same at its other addresses.
  if (reason.code() != Errc::unreachable || target.untried.empty()) {
    give_up_dialling(target, reason);
  } else if (peer.hung_up() && peer.handshake().version() != 0) {
    const Duration pause = backoff(target.hang_ups, shortest_pause_when_crowded,
                                   longest_pause_when_crowded, random_value<std::uint64_t>());
    target.timer = loop_.after(pause, [this, &target] { dial(target); });
  } else {
    dial(target);
  }
}

void Discovery::give_up_dialling(Target& target, const Error& reason) {
  const bool no_node = !target.entry->endpoint().host.empty() &&
                       (reason.code() == Errc::unreachable || reason.code() == Errc::protocol);
  give_up(target,
          fail(reason.code(), "cannot reach {}: {}{}", target.entry->endpoint().to_string(),
               reason.detail(),
               no_node ? "; check that a node listens there (--listen), and the firewall" : ""));
}

void Discovery::give_up(Target& target, const Error& reason) {
  target.awaited = false;
  target.not_before = loop_.now() + backoff(++target.failures, settings_.reconnect_min,
                                            settings_.reconnect_max, random_value<std::uint64_t>());
  PeerTable::settle(target.entry, reason);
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
    unproved_.erase(connections_.at(&peer).place);
  }
  established_[key_of(peer)] = &peer;
  return {};
}

void Discovery::on_node_info(Peer& peer) {
  Connection& connection = connections_.at(&peer);
  const bool first = !std::exchange(connection.has_node_info, true);
  if (Target* const target = connection.target) {
    target->awaited = false;
    target->failures = 0;
    target->timer.reset();
    PeerTable::settle(target->entry,
                      DiscoveryResult{peer.node_info(), peer.handshake().exchange()});
  }
  if (!first && hooks_.on_node_info) {
    hooks_.on_node_info(peer);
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

LaneEvidence Discovery::lane_evidence(Peer& peer) {
  return hooks_.lane_evidence ? hooks_.lane_evidence(peer) : LaneEvidence::inconclusive;
}

void Discovery::on_end(Peer& peer, const Error& reason) {
  Connection connection = std::move(connections_.extract(&peer).mapped());
  // The peer is still inside this call, so a task destroys it later.
  loop_.inbox()->post([ended = std::move(connection.peer)] {});
  Target* const target = connection.target;
  if (target != nullptr) {
    target->peer = nullptr;
    target->timer.reset();
    PeerTable::invalidate(*target->entry);
  }
  if (peer.established()) {
    established_.erase(key_of(peer));
    hooks_.on_lost(peer, reason);
    // The ping went to a run that has ended; another may have taken its place.
    if (target != nullptr && target->awaited) {
      resolve_host(*target);
    }
  } else if (target != nullptr) {
    on_handshake_failed(*target, peer, reason);
  } else {
    unproved_.erase(connection.place);
    if (!peer.handed_over()) {
      ++refusals_;
      log(reason.code() == Errc::unreachable ? LogLevel::info : LogLevel::warning, "refused {}: {}",
          peer.address(), reason.detail());
    }
  }
}

void Discovery::review_expiry(Target& target) {
  if (target.awaited || !table_.expire(target.entry)) {
    target.expiry = loop_.after(settings_.peer_expiry, [this, &target] { review_expiry(target); });
    return;
  }
  if (target.peer != nullptr) {
    target.peer->end(Errc::closed);
  }
  targets_.erase(target.entry.get());
}

}  // namespace railyard
