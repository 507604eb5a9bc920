#include "connect/connector.hpp"

#include <algorithm>
#include <bitset>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "connect/eviction.hpp"
#include "connect/session_record.hpp"

namespace railyard {
namespace {

using namespace std::chrono_literals;

// A session's first lane waits at least this long for a better one. RDMA is slower to connect.
constexpr Duration wait_for_better_rail = 2ms;
constexpr Duration wait_for_better_driver = 100ms;
// It also waits this many times as long as it took to connect itself.
constexpr unsigned wait_in_connect_times = 4;
// A kernel repeats a lost request ever more slowly, so a fresh attempt is quicker.
constexpr Duration retry_after = 1s;
// This is drawn at random, so that the sessions which wait for room have the same chance of it.
constexpr Duration longest_wait_for_room = 20ms;
constexpr Duration wait_after_shortage = 5s;
// The kernel takes up to a second to report a link that has just been set up.
constexpr Duration wait_for_link = 2s;
// Starting a DPDK port makes it negotiate its link anew.
constexpr Duration wait_for_dpdk_link = 9s;

/// Whether the peer itself said no, so that another rail would fare no better.
bool is_final(const Error& error) {
  const Errc code = error.code();
  return code == Errc::invalid_argument || code == Errc::shut_down || code == Errc::closed;
}

/// Whether one of the nodes is short of something. Other sessions may be doing well on that path.
bool is_shortage(const Error& error) {
  const Errc code = error.code();
  return code == Errc::no_memory || code == Errc::mapping_failed || code == Errc::peer_limit ||
         code == Errc::too_large || code == Errc::try_again;
}

/// How long the links that are down may take to come up.
Duration time_for_links(PeerPaths& paths) {
  Duration time{};
  for (const Path& pair : paths.down()) {
    const bool dpdk = pair.local.nid.net.traits().on_eal_port;
    time = std::max(time, dpdk ? wait_for_dpdk_link : wait_for_link);
  }
  return time;
}

}  // namespace

Connector::Connector(ConnectContext& context, SessionRecord& record,
                     std::shared_ptr<PeerEntry> entry, RailFilter filter)
    : context_(context),
      record_(record),
      entry_(std::move(entry)),
      plan_(context, record, std::move(filter)),
      begun_(context.loop.now()) {}

PeerPaths& Connector::paths() const { return record_.peer_state()->paths(); }

void Connector::begin() {
  Peer* const peer = context_.discovery.find(
      key_of(entry_->result().value_or(DiscoveryResult{}).exchange, Side::dialler));
  if (peer == nullptr) {
    rediscover_or_fail();
    return;
  }
  if (const auto& state = PeerState::of(context_, *peer); state.get() != record_.peer_state()) {
    record_.join(state, state->next_session_number());
    plan_.refusals().clear();
    plan_.narrow();
  }
  failures_.clear();
  record_.review();
}

void Connector::keep_lanes(std::span<const RailPair> wanted) {
  attempts_.remove_if([&](const ConnectAttempt& attempt) {
    return std::ranges::count(wanted, attempt.rails) == 0;
  });
  Deadline next = hand_over_connected();
  for (const RailPair rails : wanted) {
    const auto serves = [rails](const auto& lane) {
      return lane.second.rails == rails && lane.second.serves();
    };
    if (std::ranges::none_of(record_.lanes(), serves)) {
      next = std::min(next, start_first_lane(rails));
    } else if (has_proven_lane(rails)) {
      next = std::min(next, start_further_lanes(rails));
    }
  }
  timer_.reset();
  if (!opened_ && attempts_.empty() && next == no_deadline) {
    next = begun_ + std::min(time_for_links(paths()), context_.settings.discovery.connect_timeout);
    if (context_.loop.now() >= next) {
      rediscover_or_fail();
      return;
    }
  }
  next = std::min(next, plan_.next_change(attempts_, opened_));
  if (next != no_deadline) {
    timer_ = context_.loop.after(next - context_.loop.now(), [this] { record_.review(); });
  }
}

void Connector::cancel_attempts() {
  attempts_.clear();
  timer_.reset();
}

bool Connector::has_proven_lane(RailPair rails) const {
  return std::ranges::any_of(record_.lanes(), [rails](const auto& lane) {
    return lane.second.rails == rails && lane.second.serves() && lane.second.first_answer;
  });
}

Deadline Connector::start_first_lane(RailPair rails) {
  Path& pair = *paths().find(rails);
  const Deadline now = context_.loop.now();
  if (const auto room = room_at_.find(rails); room != room_at_.end() && now < room->second) {
    return room->second;
  }
  room_at_.erase(rails);
  std::vector<const ConnectAttempt*> pending;
  for (const ConnectAttempt& attempt : attempts_) {
    if (attempt.rails == rails && attempt.ticket.lane_index == 0) {
      pending.push_back(&attempt);
    }
  }
  const bool probes = opened_ && pair.health.broken() && !pair.connects;
  const auto refused = plan_.refusals().find(rails);
  if (!opened_) {
    if (!pending.empty() || failures_.contains(rails)) {
      return no_deadline;
    }
  } else if (refused != plan_.refusals().end() && now < refused->second) {
    return refused->second;
  } else if (probes) {
    // The sessions with one peer share their probes.
    if (now < pair.next_probe) {
      return pair.next_probe;
    }
    pair.next_probe = now + pair.health.next_wait(now, random_value<std::uint64_t>());
  } else if (!pending.empty() && now < pending.back()->begun + retry_after) {
    return pending.back()->begun + retry_after;
  }
  // The oldest attempt stays, in case the path is only slow.
  attempts_.remove_if(
      [&](const ConnectAttempt& old) { return pending.size() > 1 && &old == pending.back(); });
  start(rails, 0);
  return probes ? pair.next_probe : now + retry_after;
}

/// These wait for a proven lane on their rails, so that a dead path is not dialled many times over.
Deadline Connector::start_further_lanes(RailPair rails) {
  const unsigned width = plan_.width(rails);
  std::bitset<max_lanes_per_pair> taken;
  for (const auto& [id, lane] : record_.lanes()) {
    taken[lane.index] = taken[lane.index] || (lane.rails == rails && lane.serves());
  }
  for (const ConnectAttempt& attempt : attempts_) {
    taken[attempt.ticket.lane_index] = taken[attempt.ticket.lane_index] || attempt.rails == rails;
  }
  for (unsigned index = 0; index < width && taken.count() < width; ++index) {
    if (!taken[index]) {
      if (context_.loop.now() < next_further_lanes_) {
        return next_further_lanes_;
      }
      taken[index] = true;
      start(rails, index);
    }
  }
  return no_deadline;
}

void Connector::start(RailPair rails, unsigned index) {
  ConnectAttempt& attempt = attempts_.emplace_back();
  attempt.rails = rails;
  attempt.counted = context_.attempts;
  attempt.ticket = {.acceptor_worker = record_.peer_worker(), .session = record_.number()};
  attempt.ticket.lane_index = index % max_lanes_per_pair;
  const auto on_done = [this, &attempt](Result<pmd::Connection> connection) {
    if (!connection) {
      on_failed(attempt, connection.error());
      return;
    }
    const Digest& secret = record_.peer_state()->peer()->handshake().secret();
    const auto answer = Ticket::verify(connection->ticket, secret, Side::listener);
    if (!answer || answer->epoch != attempt.ticket.epoch) {
      on_failed(attempt, {Errc::auth_failed, "its ticket is not from this discovery"});
      return;
    }
    record_.set_peer_worker(answer->acceptor_worker);
    on_connected(attempt, std::move(connection->lane));
  };
  record_.peer_state()->start(attempt, record_.worker().host(), on_done);
}

void Connector::on_connected(ConnectAttempt& attempt, std::unique_ptr<pmd::Lane> lane) {
  const Deadline now = context_.loop.now();
  record_.peer_state()->peer()->note_answer();
  record_.peer_state()->on_path_reached(attempt.rails);
  attempts_.remove_if([&](const ConnectAttempt& other) {
    return other.rails == attempt.rails && other.ticket.lane_index == attempt.ticket.lane_index &&
           &other != &attempt;
  });
  attempt.lane = std::move(lane);
  attempt.waits_until = now + wait_in_connect_times * (now - attempt.begun);
  attempt.timer.reset();
  attempt.in_driver.reset();
  Path& pair = *paths().find(attempt.rails);
  // The peer's other sessions need not wait for this one's workers to prove the lane.
  if (!std::exchange(pair.connects, true) && pair.health.broken()) {
    record_.peer_state()->review_sessions();
  } else {
    record_.review();
  }
}

/// Whether a NIC at either end is out of queue pairs, and is closing another session's lane.
bool Connector::waits_for_room(RailPair rails, const Error& cause) {
  const Deadline now = context_.loop.now();
  const bool in_time = opened_ || now < begun_ + context_.settings.discovery.connect_timeout;
  if (!in_time ||
      (cause.code() != Errc::try_again &&
       (cause.code() != Errc::no_memory || !make_room(context_, record_, rails.local)))) {
    return false;
  }
  room_at_[rails] = now + longest_wait_for_room * (1 + random_value<std::uint8_t>()) / 256;
  return true;
}

void Connector::on_failed(ConnectAttempt& attempt, const Error& cause) {
  const RailPair rails = attempt.rails;
  const Deadline now = context_.loop.now();
  Path& pair = *paths().find(rails);
  const bool outrun = now >= attempt.begun + retry_after && pair.reached_at > attempt.begun;
  attempts_.remove_if([&](const ConnectAttempt& other) { return &other == &attempt; });
  // The path is not at fault if it carries another lane, or has let later attempts through.
  if (const bool further = has_proven_lane(rails); (further || outrun) && !is_final(cause)) {
    next_further_lanes_ = further ? now + wait_after_shortage : next_further_lanes_;
    record_.review();
    return;
  }
  if (waits_for_room(rails, cause)) {
    record_.review();
    return;
  }
  if (!opened_) {
    const Errc code = cause.code() == Errc::try_again ? Errc::peer_limit : cause.code();
    failures_.insert_or_assign(rails,
                               fail(code, "{}: {}", pair.remote.nid.to_string(), cause.detail()));
  }
  if (is_shortage(cause)) {
    if (!std::exchange(pair.last_refusal, cause)) {
      log(LogLevel::warning, "cannot open a lane from {}: {}", pair.name(), cause.detail());
    }
    plan_.refusals()[rails] = now + wait_after_shortage;
    record_.review();
  } else if (!is_final(cause)) {
    record_.peer_state()->note_failure(pair, cause);
    record_.review();
  } else if (opened_) {
    record_.on_peer_closed();
  } else {
    failures_ = {{rails, failures_.at(rails)}};
    fail_session();
  }
}

/// The first lane waits a moment while a better one is being connected, or the session's first
/// messages would leave by the wrong rail. Returns when that wait ends.
Deadline Connector::hand_over_connected() {
  const auto cost = [this](const ConnectAttempt& attempt) {
    return cost_of(paths().find(attempt.rails)->config().attributes, {});
  };
  attempts_.sort([&](const auto& one, const auto& other) { return cost(one) < cost(other); });
  for (auto place = attempts_.begin(); place != attempts_.end();) {
    if (!place->lane) {
      ++place;
      continue;
    }
    if (const PathCost best = cost(attempts_.front()); !opened_ && best < cost(*place)) {
      const Duration least =
          best.type == cost(*place).type ? wait_for_better_rail : wait_for_better_driver;
      if (const Deadline limit = std::max(place->waits_until, place->begun + least);
          context_.loop.now() < limit) {
        return limit;
      }
    }
    opened_ = true;
    failures_.clear();
    plan_.refusals().erase(place->rails);
    record_.add_lane(place->ticket, place->rails, place->port, std::move(place->lane));
    place = attempts_.erase(place);
  }
  return no_deadline;
}

void Connector::rediscover_or_fail() {
  cancel_attempts();
  if (awaits_ping_) {
    return;
  }
  if (std::exchange(pinged_again_, true)) {
    fail_session();
    return;
  }
  // What the table knew may be out of date: the peer may have restarted, or a port come up.
  awaits_ping_ = true;
  context_.table.look_up(
      entry_->endpoint(), PeerTable::Age::fresh,
      [this, owner = record_.weak_from_this()](const auto&, const Status& found) {
        if (owner.expired() || record_.ending() || opened_) {
          return;
        }
        awaits_ping_ = false;
        if (found) {
          begin();
        } else {
          record_.end_soon(found.error(), {});
        }
      });
}

void Connector::fail_session() {
  Errc code = Errc::peer_lost;
  std::vector<std::string> causes;
  for (const auto& [rails, failure] : failures_) {
    code = failure.code();
    causes.emplace_back(failure.detail());
  }
  const Peer* const peer = record_.peer_state() != nullptr ? record_.peer_state()->peer() : nullptr;
  if (causes.empty() && peer != nullptr) {
    for (const Path& pair : paths().down()) {
      if (plan_.filter().allow(pair.local.nid, pair.remote.nid)) {
        code = Errc::unreachable;
        causes.push_back(fmt::format("{} rail {} is down; check its link",
                                     pair.local.up ? "the peer's" : "this node's",
                                     (pair.local.up ? pair.remote : pair.local).nid.to_string()));
      }
    }
  }
  if (causes.empty() && peer != nullptr) {
    std::vector<pmd::RailInfo> ours;
    for (const LocalRail* const rail : context_.rails.visible(peer->route())) {
      ours.push_back(rail->describe());
    }
    code = Errc::incompatible;
    causes.push_back(
        fmt::format("none of this node's rails ({}) can reach one of the peer's ({}){}",
                    list_nids(ours), list_nids(peer->node_info().rails),
                    plan_.filter().local || plan_.filter().remote
                        ? " by the NIDs asked for; choose a pair from these"
                        : "; give both a net in common with --net"));
  }
  record_.abort(fail(code, "cannot connect to {}: {}", entry_->endpoint().to_string(),
                     causes.empty() ? "it has gone; connect again" : join(causes, "; ")));
}

}  // namespace railyard
