#include "connect/session_record.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "monitor/figures.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// A lane's last frames, and its own reason for ending, may be just behind the end of discovery.
constexpr auto grace_for_lanes = std::chrono::milliseconds(200);
// This is added to `peer-timeout` for one more probe, so that any shorter cut is survived.
constexpr auto time_to_reconnect = std::chrono::seconds(1);
// A peer's request for a lane may have crossed a lane that is newer than this.
constexpr auto crossing_time = std::chrono::milliseconds(500);
// A lane that has worked for this long is not flapping, so it may be connected again at once.
constexpr auto steady_time = std::chrono::seconds(1);
constexpr auto stall_signal_interval = std::chrono::seconds(1);
// A drain needs both workers, so an evicted lane is closed outright after this long.
constexpr auto time_to_drain = std::chrono::milliseconds(250);

}  // namespace

const WorkerCore& SessionRecord::worker() const {
  return *context_.workers.at(session_->host().index());
}

std::uint32_t SessionRecord::turn() const {
  return static_cast<std::uint32_t>(peer_state_->peer()->handshake().exchange() >> 48U) + number_;
}

LaneConfig SessionRecord::config_for(RailPair rails) const {
  LaneConfig config = peer_state_->paths().find(rails)->config();
  config.may_spread = connector_ && !connector_->plan().is_spread();
  return config;
}

NodeStatus::Lane SessionRecord::status_of(const Lane& lane) const {
  const Path& pair = *peer_state_->paths().find(lane.rails);
  const char* const serving = lane.first_answer ? "up" : "opening";
  NodeStatus::Lane status;
  railyard::add_lane(status, *lane.counters);
  status.id = lane.id;
  status.peer = peer_state_->id();
  status.worker = session_->host().index();
  status.local_nid = pair.local.nid.to_string();
  status.peer_nid = pair.remote.nid.to_string();
  status.driver = pair.local.nid.net.driver();
  status.state = lane.serves() ? serving : "closing";
  status.encrypted = lane.encrypted;
  return status;
}

void SessionRecord::connect(std::shared_ptr<PeerEntry> entry, const RailFilter& filter) {
  connector_ = std::make_unique<Connector>(context_, *this, std::move(entry), filter);
  connector_->begin();
}

void SessionRecord::join(std::shared_ptr<PeerState> peer_state, std::uint32_t number) {
  peer_state_ = std::move(peer_state);
  number_ = number;
  peer_state_->sessions()[number] = this;
}

void SessionRecord::leave(bool tell_peer) {
  if (!peer_state_) {
    return;
  }
  if (tell_peer && peer_state_->peer() != nullptr) {
    peer_state_->peer()->signal(ControlType::closed, number_);
  }
  peer_state_->sessions().erase(number_);
  for (const auto& [id, lane] : std::exchange(lanes_, {})) {
    --peer_state_->paths().find(lane.rails)->lanes;
  }
}

void SessionRecord::add_lane(const Ticket& ticket, RailPair rails, const RailPort& port,
                             std::unique_ptr<pmd::Lane> lane) {
  const Peer& peer = *peer_state_->peer();
  const NodeInfo& node_info = peer.node_info();
  Path& pair = *peer_state_->paths().find(rails);
  pair.tried = pair.revived = pair.remote.up = true;
  pair.last_refusal.reset();
  ++pair.lanes;
  room_wait_.fruitless_tries = 0;
  SessionHost& host = session_->host();
  const auto counters = CounterSum::open_lane(
      {context_.rails.find(rails.local)->counters, peer_state_->counters(), worker().counters()},
      context_.loop.inbox());
  lanes_[ticket.epoch] = {rails,    ticket.lane_index,  config_for(rails), ++context_.last_lane_id,
                          counters, context_.loop.now()};
  SessionInfo info{peer.address(),
                   node_info.incarnation,
                   peer_worker_,
                   node_info.workers,
                   pair.local.nid.to_string(),
                   pair.remote.nid.to_string(),
                   std::string(pair.local.nid.net.driver())};
  lanes_[ticket.epoch].encrypted = info.encrypted = lane->capabilities().encrypted;
  info.peer_name = node_info.name;
  LaneBinding binding{.id = ticket.epoch,
                      .port = port,
                      .lane = std::move(lane),
                      .counters = counters,
                      .config = config_for(rails),
                      .place = {ticket.connector_rail, ticket.acceptor_rail, ticket.lane_index},
                      .turn = turn(),
                      .info = std::move(info),
                      .checksums = node_info.checksums || context_.settings.checksums,
                      .peer_restarted = connector_ && connector_->entry().restarted_for(
                                                          host.index(), node_info.incarnation),
                      .peer_max_message_size = node_info.max_message_size,
                      .activity = peer.activity()};
  host.loop().mailbox().post([session = session_, binding = std::move(binding)]() mutable {
    session->attach(std::move(binding));
  });
}

void SessionRecord::send_config(LaneId id, const LaneConfig& config) const {
  session_->on_worker([id, config](SessionCore& core) { core.configure_lane(id, config); });
}

void SessionRecord::close_lane(LaneId id) {
  Lane& lane = lanes_.at(id);
  lane.config.admin_state = LaneConfig::AdminState::close;
  lane.config.attributes.failed = lane.config.attributes.failed || lane.failure;
  send_config(id, lane.config);
}

void SessionRecord::review() {
  if (ending() || !peer_state_ || peer_state_->peer() == nullptr) {
    return;
  }
  const auto wanted = connector_ && !parked_ ? connector_->wanted() : std::vector<RailPair>();
  const auto is_wanted = [&](const Lane& lane) {
    return std::ranges::count(wanted, lane.rails) != 0;
  };
  // A lane that is no longer wanted stays until one that is wanted has answered.
  const bool can_spare = parked_ || std::ranges::any_of(lanes_, [&](const auto& entry) {
                           const Lane& lane = entry.second;
                           return is_wanted(lane) && lane.first_answer && lane.serves();
                         });
  for (auto& [id, lane] : lanes_) {
    LaneConfig config = config_for(lane.rails);
    config.admin_state = std::max({config.admin_state, lane.config.admin_state,
                                   can_spare && !is_wanted(lane) ? LaneConfig::AdminState::drain
                                                                 : LaneConfig::AdminState::serve});
    if (std::exchange(lane.config, config) != config) {
      send_config(id, config);
    }
  }
  if (connector_) {
    connector_->keep_lanes(wanted);
  }
}

void SessionRecord::ensure_lane(bool peer_asked) {
  if (std::exchange(parked_, false)) {
    review();
  } else {
    session_->on_worker([peer_asked](SessionCore& core) { core.check_lanes(peer_asked); });
  }
}

void SessionRecord::on_answer(LaneId id) {
  if (ending() || !lanes_.contains(id)) {
    return;
  }
  need_ = Need::none;
  end_timer_.reset();
  Lane& lane = lanes_.at(id);
  Path& pair = *peer_state_->paths().find(lane.rails);
  const bool is_first = !lane.first_answer;
  lane.first_answer = lane.first_answer.value_or(context_.loop.now());
  const LaneConfig before = pair.config();
  const bool was_broken = pair.health.broken();
  if (was_broken) {
    log(LogLevel::info, "the path from {} works again", pair.name());
  }
  pair.health.on_answer(context_.loop.now());
  pair.proven_at = context_.loop.now();
  peer_state_->end_check(lane.rails);
  if (was_broken || pair.config() != before) {
    peer_state_->review_sessions();
  } else if (is_first) {
    review();
  }
}

void SessionRecord::on_stalled(LaneId id, Duration silence) {
  if (ending() || !lanes_.contains(id) ||
      lanes_.at(id).config.admin_state == LaneConfig::AdminState::close) {
    return;
  }
  Lane& lane = lanes_.at(id);
  Path& pair = *peer_state_->paths().find(lane.rails);
  if (connector_ && peer_state_->is_cut(lane.rails, worker().host(), silence)) {
    lane.failure = fail(Errc::unreachable, "{} answers no probe; check the cable and the switch",
                        pair.remote.nid.to_string());
  } else if (silence < context_.settings.discovery.peer_timeout && need_ != Need::overdue) {
    // Only the connector can check a path. Once it probes the lane, that stalls at its end too.
    if (!connector_) {
      tell_of_stall();
    }
    return;
  } else if (!lane.first_answer && pair.proven_at < lane.opened_at) {
    lane.failure = fail(Errc::unreachable, "{} gets no full-size packet; check the MTU on the way",
                        pair.remote.nid.to_string());
  }
  // With no failure, only this flow may be in trouble, and its successor will tell.
  close_lane(id);
}

void SessionRecord::tell_of_stall() {
  if (context_.loop.now() >= told_of_stall_at_ + stall_signal_interval) {
    told_of_stall_at_ = context_.loop.now();
    peer_state_->peer()->signal(ControlType::stalled, number_);
  }
}

void SessionRecord::on_silent(Duration silence) {
  if (ending() || parked_) {
    return;
  }
  if (connector_) {
    connector_->plan().add_standbys(silence);
    review();
  } else {
    tell_of_stall();
  }
}

void SessionRecord::on_bulk() {
  if (connector_) {
    connector_->plan().spread();
    review();
  }
}

void SessionRecord::on_busy(LaneId id) {
  if (connector_ && lanes_.contains(id)) {
    connector_->plan().widen(lanes_.at(id).rails);
    review();
  }
}

void SessionRecord::on_closed(LaneId id, const std::optional<Error>& reported) {
  if (!lanes_.contains(id)) {
    return;
  }
  const Lane lane = std::move(lanes_.extract(id).mapped());
  Path& pair = *peer_state_->paths().find(lane.rails);
  const std::optional<Error>& failure = lane.failure ? lane.failure : reported;
  --pair.lanes;
  if (ending()) {
    if (lanes_.empty()) {
      end();
    }
    return;
  }
  // If the peer hung up, word of that came over the path. The next attempt shows whether it works.
  const bool hung_up = failure && failure->code() == Errc::peer_lost;
  if (hung_up) {
    peer_state_->peer()->note_closed_lane();
  }
  if (need_ == Need::overdue && lanes_.empty()) {
    // If the lanes were only closed, the worker asks again, and the wait starts afresh.
    need_ = Need::none;
    if (failure) {
      pair.last_failure = failure;
      end_for_want_of_lanes();
    }
  }
  if ((failure && !hung_up) || is_cut_short_again(lane, hung_up)) {
    peer_state_->note_failure(pair, failure.value_or(Errc::peer_lost));
  }
  review();
}

/// Lanes that keep ending early must not be connected again without a pause. One alone may have
/// been evicted, since its end can overtake the peer's signal.
bool SessionRecord::is_cut_short_again(const Lane& lane, bool hung_up) {
  const Deadline now = context_.loop.now();
  const bool is_early = !lane.first_answer || (hung_up && now <= *lane.first_answer + steady_time);
  if (!connector_ || !lane.serves() || !is_early) {
    return false;
  }
  cut_short_at_ = std::min(cut_short_at_, now);
  return lane.opened_at > cut_short_at_;
}

void SessionRecord::park() {
  cut_short_at_ = no_deadline;
  // Without the discovery connection, the peer could not ask for a lane again.
  if (!ending() && !lanes_.empty() && !peer_state_->peer()->channel_silent()) {
    parked_ = true;
    if (connector_) {
      connector_->plan().narrow();
    }
    review();
  }
}

bool SessionRecord::may_be_evicted() const {
  return !ending() && !is_being_evicted() && !peer_state_->peer()->channel_silent();
}

bool SessionRecord::is_being_evicted() const {
  return std::ranges::any_of(
      lanes_, [this](const auto& lane) { return lane.second.id <= last_evicted_lane_; });
}

void SessionRecord::evict() {
  last_evicted_lane_ = context_.last_lane_id;
  eviction_timer_ = context_.loop.after(time_to_drain, [this] {
    for (const auto& [id, lane] : lanes_) {
      if (lane.id <= last_evicted_lane_) {
        close_lane(id);
      }
    }
  });
  if (connector_) {
    park();
  } else {
    peer_state_->peer()->signal(ControlType::park, number_);
  }
}

void SessionRecord::reopen() {
  if (ending()) {
    return;
  }
  if (need_ == Need::none) {
    need_ = Need::waiting;
    need_began_ = context_.loop.now();
    const Duration limit = context_.settings.discovery.peer_timeout + time_to_reconnect;
    end_timer_ = context_.loop.after(limit, [this] {
      // A lane that has connected may only be waiting for the peer's worker to be polled.
      need_ = Need::overdue;
      if (lanes_.empty() && !ending()) {
        end_for_want_of_lanes();
      }
    });
  }
  if (connector_) {
    parked_ = false;
    review();
  } else {
    peer_state_->peer()->signal(ControlType::reopen, number_);
  }
}

void SessionRecord::serve_gpus(const Gpus& gpus) {
  if (ending()) {
    return;
  }
  // With host memory at one end, every rail of the GPU has a partner already.
  if (connector_ && gpus.local && gpus.peer) {
    connector_->plan().add_gpus(gpus);
  }
  on_bulk();
  const PathCost best = connector_ ? connector_->plan().best_between(gpus)
                                   : peer_state_->paths().best_between(gpus, {});
  session_->on_worker(
      [gpus, best](SessionCore& core) { core.rma().initiator.gpu_lanes().on_best(gpus, best); });
}

/// Replaces the lanes that only this side still believes in, even if its worker is not polled.
void SessionRecord::on_peer_has_no_lane() {
  for (auto& [id, lane] : lanes_) {
    if (lane.serves() && !traits_of(lane.config.attributes.type).same_host && lane.first_answer &&
        context_.loop.now() > *lane.first_answer + crossing_time) {
      close_lane(id);
    }
  }
  ensure_lane(true);
  review();
}

void SessionRecord::on_peer_closed() {
  // Both sides may have waited for a lane in vain, and the peer have given up a moment sooner.
  if (!ending() && need_ != Need::none && lanes_.empty() &&
      context_.loop.now() >= need_began_ + context_.settings.discovery.peer_timeout) {
    end_for_want_of_lanes();
    return;
  }
  end_soon(
      fail(Errc::closed, "{} ended the session; connect again", peer_state_->peer()->address()),
      grace_for_lanes);
}

void SessionRecord::on_peer_lost(const Error& reason, bool timed_out) {
  if (connector_ && connector_->may_rediscover() && !timed_out) {
    connector_->rediscover_or_fail();  // Another run of the peer may have taken its place.
  } else {
    end_soon(reason, timed_out ? Duration{} : grace_for_lanes);
  }
}

void SessionRecord::set_end_reason(const Error& reason) {
  end_reason_ = reason;
  if (connector_) {
    connector_->cancel_attempts();
  }
}

void SessionRecord::end() const {
  session_->on_worker([reason = *end_reason_](SessionCore& core) { core.on_peer_gone(reason); });
}

void SessionRecord::end_soon(const Error& reason, Duration grace) {
  if (!ending()) {
    set_end_reason(reason);
    end_timer_ = context_.loop.after(lanes_.empty() ? Duration{} : grace, [this] { end(); });
  }
}

void SessionRecord::abort(const Error& reason) {
  set_end_reason(reason);
  session_->on_worker([reason](SessionCore& core) { core.abort(reason); });
}

void SessionRecord::end_for_want_of_lanes() {
  std::vector<std::string> causes;
  for (const NodeStatus::Path& path : peer_state_->status(true).paths) {
    if (path.state == "failed") {
      causes.push_back(fmt::format("{} to {}: {}", path.local_nid, path.peer_nid, path.reason));
    }
  }
  abort(fail(Errc::peer_lost, "no rail has reached {} for {} (peer-timeout): {}",
             peer_state_->peer()->address(),
             format_duration(context_.settings.discovery.peer_timeout),
             causes.empty() ? "they have no net in common; add one with `railyard net add`"
                            : railyard::join(causes, "; ")));
}

}  // namespace railyard
