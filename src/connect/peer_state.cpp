#include "connect/peer_state.hpp"

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "connect/encryption.hpp"
#include "connect/path_check.hpp"
#include "connect/session_record.hpp"

namespace railyard {
namespace {

// A congested path always has some lane that is stalled, and is checked no more often than this.
constexpr Duration check_interval = std::chrono::milliseconds(500);

}  // namespace

const std::shared_ptr<PeerState>& PeerState::of(ConnectContext& context, Peer& peer) {
  std::shared_ptr<PeerState>& state = context.peers[key_of(peer)];
  if (!state) {
    state = std::make_shared<PeerState>(context, peer);
  }
  return state;
}

PeerState::PeerState(ConnectContext& context, Peer& peer)
    : context_(context), peer_(&peer), id_(++context.last_peer_id), paths_(context.rails, peer) {}

PeerState::~PeerState() = default;

NodeStatus::Peer PeerState::status(bool untried) {
  NodeStatus::Peer status;
  counters_->read(status);
  status.id = id_;
  status.address = peer_->address();
  status.name = peer_->node_info().name;
  status.incarnation = peer_->node_info().incarnation;
  status.sessions = static_cast<unsigned>(sessions_.size());
  paths_.describe(status, untried);
  return status;
}

void PeerState::start(ConnectAttempt& attempt, const std::shared_ptr<SessionHost>& worker,
                      Function<void(Result<pmd::Connection>)> on_done) {
  LocalRail& rail = *context_.rails.find(attempt.rails.local);
  attempt.begun = context_.loop.now();
  attempt.ticket.connector_worker = worker->index() & 0x7ffU;
  attempt.ticket.connector_rail = attempt.rails.local;
  attempt.ticket.acceptor_rail = attempt.rails.remote;
  attempt.ticket.exchange = peer_->handshake().exchange();
  attempt.ticket.epoch = ++last_epoch_;

  const auto finish = [done = std::make_shared<decltype(on_done)>(std::move(on_done))](
                          Result<pmd::Connection> connection) {
    // The callback may destroy this closure, so it is called through a copy of the pointer.
    (*std::shared_ptr(done))(std::move(connection));
  };
  const auto port = context_.rails.port(rail, worker);
  const Duration limit = context_.settings.discovery.connect_timeout;
  const Error error =
      port ? fail(Errc::unreachable, "no answer within {}", format_duration(limit)) : port.error();
  attempt.timer =
      context_.loop.after(port ? limit : Duration{}, [finish, error] { finish(error); });
  if (port) {
    pmd::RailInfo remote = paths_.find(attempt.rails)->remote;
    remote.up = true;  // The attempt itself will show whether the peer's rail is up.
    attempt.port = *port;
    pmd::Route route = peer_->route();
    route.lane_index = attempt.ticket.lane_index;
    const Nid& local = paths_.find(attempt.rails)->local.nid;
    attempt.ticket.in_clear = may_go_in_clear(context_.settings, *peer_, {local, remote.nid});
    route.keys = lane_keys(attempt.ticket, peer_->handshake().secret(), Side::dialler);
    attempt.in_driver = rail.driver->connect(
        port->port, remote, route, attempt.ticket.sign(peer_->handshake().secret(), Side::dialler),
        finish);
  }
}

void PeerState::refresh() {
  probes_.clear();
  checks_.clear();
  paths_.refresh(context_.loop.now());
  review_sessions();
}

void PeerState::review_sessions() {
  for (const auto& [number, record] : sessions_) {
    record->review();
  }
}

void PeerState::probe_liveness() {
  if (peer_->side() != Side::dialler || sessions_.empty() ||
      context_.loop.now() < no_probes_before_) {
    return;
  }
  for (const auto& [number, record] : sessions_) {
    record->ensure_lane(false);
  }
  const std::shared_ptr<SessionHost>& worker = sessions_.begin()->second->worker().host();
  for (const RailPair rails : paths_.wanted({})) {
    // The oldest probe on the pair stays, in case the path is only slow.
    probes_.remove_if([rails, seen = 0](const ConnectAttempt& probe) mutable {
      return probe.rails == rails && seen++ != 0;
    });
    ConnectAttempt& probe = probes_.emplace_back();
    probe.rails = rails;
    start(probe, worker, [this, &probe](const Result<pmd::Connection>& answer) {
      if (!answer && answer.error().code() == alive_refusal) {
        peer_->note_answer();
        on_path_reached(probe.rails);
        no_probes_before_ = context_.loop.now() + context_.settings.discovery.keepalive / 2;
        probes_.clear();
      } else {
        probes_.remove_if([&probe](const ConnectAttempt& other) { return &other == &probe; });
      }
    });
  }
}

void PeerState::note_failure(Path& pair, const Error& failure) {
  const LaneConfig before = pair.config();
  const Deadline now = context_.loop.now();
  const bool is_news = !pair.health.broken();
  // A peer that exits closes its lanes, and most hosts advertise some interface that leads nowhere.
  const bool usual = failure.code() == Errc::peer_lost ||
                     (!pair.tried && pair.local.nid.net.traits().on_interface);
  pair.health.on_failure(now);
  pair.tried = true;
  pair.last_failure = failure;
  if (is_news) {
    log(usual ? LogLevel::info : LogLevel::warning, "the path from {} ({}) has failed: {}",
        pair.name(), peer_->address(), failure.detail());
    pair.next_probe = now + pair.health.next_wait(now, random_value<std::uint64_t>());
  }
  if (std::exchange(pair.connects, false) || pair.config() != before) {
    review_sessions();
  }
}

bool PeerState::is_cut(RailPair rails, const std::shared_ptr<SessionHost>& worker,
                       Duration silence) {
  const Deadline now = context_.loop.now();
  if (const auto found = checks_.find(rails); found != checks_.end()) {
    const PathCheck& check = *found->second;
    if (!check.has_failed() || check.begun() >= now - silence) {
      return check.has_failed();
    }
  }
  if (context_.rails.find(rails.local) != nullptr &&
      now >= paths_.find(rails)->reached_at + check_interval) {
    checks_[rails] = std::make_unique<PathCheck>(context_, *this, rails, worker, silence);
  }
  return false;
}

void PeerState::on_path_reached(RailPair rails) {
  paths_.find(rails)->reached_at = context_.loop.now();
  end_check(rails);
}

void PeerState::end_check(RailPair rails) { checks_.erase(rails); }

void PeerState::on_lost(const Error& reason) {
  const Error lost =
      fail(Errc::peer_lost, "lost {}: {}; check that it is running, and connect again",
           std::exchange(peer_, nullptr)->address(), reason.detail());
  probes_.clear();
  checks_.clear();
  for (const auto& [number, record] : std::exchange(sessions_, {})) {
    record->on_peer_lost(lost, reason.code() == Errc::peer_lost);
  }
}

}  // namespace railyard
