#include "sim/slow_path.hpp"

#include <algorithm>

#include "session/session_core.hpp"

namespace railyard::sim {
namespace {

using AdminState = LaneConfig::AdminState;

constexpr Duration grace_for_lanes = 200ms;
constexpr Duration peer_timeout = 5s;

/// The pairs that would have a lane if all of them worked.
std::vector<Candidate> partners_among(const std::vector<Candidate>& candidates) {
  std::vector<Candidate> working = candidates;
  for (Candidate& pair : working) {
    pair.attributes.failed = false;
  }
  const std::vector<Use> uses = plan_lanes(working);
  std::vector<Candidate> partners;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (uses[index] == Use::lane) {
      partners.push_back(candidates[index]);
    }
  }
  return partners;
}

}  // namespace

SlowPath::SlowPath(World& world, Fabric& fabric, Process& process)
    : world_(world),
      fabric_(fabric),
      process_(process),
      delay_(world.random.one_of<Duration>({20us, 200us, 5ms})),
      last_lane_(process.name() == 'A' ? 0 : 500),
      checksums_(world.random.chance(5)) {
  process.worker.slow_path = this;
  process.worker.memory->await = [this](std::unique_ptr<Revocation> revocation) {
    ++revocations_;
    await(std::move(revocation), world_.now() + process_.host().settings().fence_timeout);
  };
}

void SlowPath::introduce(SlowPath& one, SlowPath& other) {
  for (const auto& [self, peer] : {std::pair(&one, &other), {&other, &one}}) {
    self->peer_ = peer;
    for (const Rail& local : self->process_.rails) {
      for (const Rail& remote : peer->process_.rails) {
        if (local.net == remote.net) {
          Path& pair = self->pairs_[{local.id, remote.id}];
          pair.local.id = local.id;
          pair.remote.id = remote.id;
          pair.local.nid.net = local.net;
        }
      }
    }
    self->refresh(self->process_.rails, &Path::local);
    self->refresh(peer->process_.rails, &Path::remote);
  }
}

template <class Task>
void SlowPath::hear(const SessionRef& session, Task task) {
  const auto found = std::ranges::find_if(lines_, [&](const auto& entry) {
    return entry.second.session && &**entry.second.session == &*session;
  });
  last_heard_ = std::max(last_heard_, world_.now() + world_.random.up_to(delay_));
  world_.at(last_heard_, [&line = found->second, task = std::move(task)] { task(line); });
}

void SlowPath::signal_peer(Function<void()> task) {
  last_told_ = std::max(last_told_, world_.now() + world_.random.scale(10us, 4 * delay_));
  world_.at(last_told_, std::move(task));
}

SlowPath::Line& SlowPath::line_of(std::uint32_t number) {
  return lines_.try_emplace(number, number).first->second;
}

Session SlowPath::connect(std::uint32_t number) {
  Line& line = line_of(number);
  line.session = SessionCore::create(process_.worker.host, SessionCore::Role::connector, "the peer",
                                     bytes_of(number));
  line.dials = true;
  line.peer_incarnation = peer_->process_.worker.memory->incarnation;
  peer_->line_of(number).peer_incarnation = process_.worker.memory->incarnation;
  (*line.session)->join();
  process_.nic.has_work = true;
  review(line);
  return Access::make<Session>(**line.session);
}

void SlowPath::on_rails_changed() {
  refresh(process_.rails, &Path::local);
  signal_peer(
      [peer = peer_, advertised = process_.rails] { peer->refresh(advertised, &Path::remote); });
}

void SlowPath::refresh(const std::vector<Rail>& rails, pmd::RailInfo Path::* side) {
  for (auto& [ids, pair] : pairs_) {
    const bool was_up = pair.up();
    pmd::RailInfo& info = pair.*side;
    info.up = rails[info.id].down == 0;
    info.leaving = rails[info.id].removed != 0;
    info.priority = rails[info.id].priority;
    info.lanes = rails[info.id].lanes;
    info.lanes_are_set = rails[info.id].lanes_are_set;
    pair.fault = process_.rails[ids.local].drill;
    if (was_up && !pair.up() && pair.tried) {
      pair.health.on_failure(world_.now());
    } else if (!was_up) {
      pair.next_probe = world_.now();
    }
  }
  review();
}

std::vector<RailPair> SlowPath::wanted(const Line& line) const {
  const auto available = [](const Path& pair) { return pair.up() && !pair.leaving(); };
  std::vector<Candidate> candidates;
  candidates.reserve(pairs_.size());
  for (const auto& [ids, pair] : pairs_) {
    const unsigned distance = ids.local == ids.remote ? 0 : pair.local.nid.net.number % 2;
    candidates.emplace_back(ids, distance, pair.config().attributes, pair.tried)
        .attributes.failed |= !available(pair);
  }
  std::optional<std::vector<Use>> first;
  if (!line.spread) {
    const std::vector<Candidate> partners = partners_among(candidates);
    first = first_lanes(partners, 0, line.number, line.extra_standbys);
    candidates = first ? partners : candidates;
  }
  const std::vector<Use> uses = first ? *first : plan_lanes(candidates);
  std::vector<RailPair> chosen;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (uses[index] == Use::lane && available(pairs_.at(candidates[index].rails))) {
      chosen.push_back(candidates[index].rails);
    }
  }
  return chosen;
}

void SlowPath::review() {
  for (auto& [number, line] : lines_) {
    review(line);
  }
}

void SlowPath::review(Line& line) {
  if (line.ending || !line.session) {
    return;
  }
  const auto plan = line.dials && !line.parked ? wanted(line) : std::vector<RailPair>();
  const auto is_wanted = [&](const LaneRecord& lane) {
    return std::ranges::count(plan, lane.rails) != 0;
  };
  const bool can_spare =
      line.parked || std::ranges::any_of(line.lanes, [&](const auto& entry) {
        const LaneRecord& lane = entry.second;
        return is_wanted(lane) && lane.answered && lane.config.admin_state == AdminState::serve;
      });
  for (auto& [id, lane] : line.lanes) {
    LaneConfig config = pairs_.at(lane.rails).config();
    config.may_spread = line.dials && !line.spread;
    config.admin_state =
        std::max({config.admin_state, lane.config.admin_state,
                  can_spare && !is_wanted(lane) ? AdminState::drain : AdminState::serve});
    world_.count(Seen::drains, config.admin_state == AdminState::drain &&
                                       lane.config.admin_state == AdminState::serve
                                   ? 1
                                   : 0);
    if (std::exchange(lane.config, config) != config) {
      constexpr std::array admin_states = {"serve", "drain", "close"};
      world_.trace("{} lane {} is told to {} (priority {}, failed {}, degraded {}, recovering {})",
                   process_.name(), id,
                   admin_states.at(static_cast<std::size_t>(config.admin_state)),
                   config.attributes.priority, config.attributes.failed, config.attributes.degraded,
                   config.recovering);
      process_.post([session = *line.session, which = id, config] {
        session->configure_lane(which, config);
      });
    }
  }
  for (const RailPair rails : plan) {
    for (unsigned index = 0; index < pairs_.at(rails).width(line.busy); ++index) {
      const Slot slot{rails, static_cast<std::uint16_t>(index)};
      const auto serves = [slot](const auto& lane) {
        return Slot{lane.second.rails, lane.second.index} == slot &&
               lane.second.config.admin_state == AdminState::serve;
      };
      if (std::ranges::none_of(line.lanes, serves) && !line.dialling.contains(slot)) {
        dial_if_due(line, slot);
      }
    }
  }
}

void SlowPath::dial_if_due(Line& line, Slot slot) {
  const Path& pair = pairs_.at(slot.rails);
  if (!pair.health.broken() || pair.next_probe <= world_.now()) {
    line.dialling.insert(slot);
    world_.after(world_.random.scale(10us, 4 * delay_), [this, &line, slot] { knock(line, slot); });
  } else if (pair.next_probe < line.next_review) {
    line.next_review = pair.next_probe;
    world_.at(pair.next_probe, [this, &line] {
      if (line.next_review <= world_.now()) {
        line.next_review = no_deadline;
        review(line);
      }
    });
  }
}

/// The request for a lane reaches the peer, or does not. Either end may be handed over first.
void SlowPath::knock(Line& line, Slot slot) {
  const RailPair rails = slot.rails;
  Rail& ours = process_.rails[rails.local];
  Rail& theirs = peer_->process_.rails[rails.remote];
  Line& far = peer_->line_of(line.number);
  if (!passes(ours, theirs) || theirs.down + theirs.removed != 0 || far.ending) {
    on_dial_failed(line, slot, world_.random.scale(1ms, 300ms));
    return;
  }
  if (!far.session) {
    far.session = SessionCore::create(peer_->process_.worker.host, SessionCore::Role::acceptor,
                                      "the peer", {});
    peer_->process_.post([session = *far.session] { session->join(); });
  }
  const auto near_end = std::make_shared<End>(world_, process_.nic, ours, ++last_lane_);
  const auto far_end = std::make_shared<End>(world_, peer_->process_.nic, theirs, last_lane_);
  fabric_.connect(near_end, far_end);
  world_.after(ours.is(NetType::o2ib) ? world_.random.up_to(peer_->delay_) : Duration{},
               [peer = peer_, &far, slot, far_end] {
                 peer->hand_over(far, {{slot.rails.remote, slot.rails.local}, slot.index}, far_end);
               });
  world_.after(world_.random.up_to(delay_), [this, &line, slot, near_end] {
    if (passes(near_end->peer->rail, near_end->rail)) {
      line.dialling.erase(slot);
      hand_over(line, slot, near_end);
      review(line);
    } else {
      near_end->stop(Errc::closed);
      on_dial_failed(line, slot, world_.random.scale(1ms, 300ms));
    }
  });
}

void SlowPath::on_dial_failed(Line& line, Slot slot, Duration wait) {
  world_.after(wait, [this, &line, slot] {
    const RailPair rails = slot.rails;
    line.dialling.erase(slot);
    if (!line.ending) {
      world_.trace("{} cannot connect rail {} to {}", process_.name(), rails.local, rails.remote);
      note_failure(pairs_.at(rails));
      review();
    }
  });
}

void SlowPath::hand_over(Line& line, Slot slot, const std::shared_ptr<End>& end) {
  const RailPair rails = slot.rails;
  auto lane = std::make_unique<Lane>(world_, end);
  if (line.ending) {
    return;
  }
  world_.trace("{} session {} gets lane {}, from rail {} to {}", process_.name(), line.number,
               end->id, rails.local, rails.remote);
  Path& pair = pairs_.at(rails);
  pair.tried = true;
  LaneConfig config = pair.config();
  config.may_spread = line.dials && !line.spread;
  line.lanes[end->id] = {rails, slot.index, config};
  ++lanes_opened_;
  const RailPair dialled = line.dials ? rails : RailPair{rails.remote, rails.local};
  SessionInfo info;
  info.peer_incarnation = line.peer_incarnation;
  LaneBinding binding{.id = end->id,
                      .port = {rails.local, process_.port, end->rail.is(NetType::o2ib)},
                      .lane = std::move(lane),
                      .counters = process_.counters,
                      .config = config,
                      .place = {dialled.local, dialled.remote, slot.index},
                      .turn = line.number,
                      .info = info,
                      .checksums = checksums_ || peer_->checksums_,
                      .peer_max_message_size = max_message_size,
                      .activity = line.activity};

  process_.post([session = *line.session, binding = std::move(binding)]() mutable {
    session->attach(std::move(binding));
  });
}

void SlowPath::close_lane(const Line& line, LaneId id, LaneRecord& lane) {
  lane.config.admin_state = AdminState::close;
  process_.post(
      [session = *line.session, id, config = lane.config] { session->configure_lane(id, config); });
}

void SlowPath::note_failure(Path& pair) {
  ++failures_;
  pair.tried = true;
  pair.health.on_failure(world_.now());
  pair.next_probe = world_.now() + pair.health.next_wait(world_.now(), world_.random.next());
}

void SlowPath::on_answer(SessionRef session, LaneId lane) {
  hear(session, [this, lane](Line& line) {
    if (line.ending) {
      return;
    }
    line.needs_lane = false;
    LaneRecord& record = line.lanes.at(lane);
    Path& pair = pairs_.at(record.rails);
    const LaneConfig before = pair.config();
    const bool was_broken = pair.health.broken();
    const bool is_first = !std::exchange(record.answered, true);
    record.first_answer = is_first ? world_.now() : record.first_answer;
    world_.count(Seen::recoveries, was_broken ? 1 : 0);
    pair.health.on_answer(world_.now());
    if (is_first || was_broken || pair.config() != before) {
      review();
    }
  });
}

/// The path check is taken to be right, and to need half a second.
void SlowPath::on_stalled(SessionRef session, LaneId lane, Duration silence) {
  hear(session, [this, lane, silence](Line& line) {
    const auto found = line.lanes.find(lane);
    if (line.ending || found == line.lanes.end()) {
      return;
    }
    const RailPair rails = found->second.rails;
    const Rail& ours = process_.rails[rails.local];
    const Rail& theirs = peer_->process_.rails[rails.remote];
    const bool is_cut =
        line.dials && silence >= 700ms && !(passes(ours, theirs) && passes(theirs, ours));
    if (is_cut) {
      note_failure(pairs_.at(rails));
    }
    if (is_cut || silence >= peer_timeout) {
      close_lane(line, lane, found->second);
      review();
    } else if (!line.dials) {
      signal_peer([peer = peer_, &far = peer_->line_of(line.number)] {
        if (far.session) {
          peer->process_.post([session = *far.session] { session->check_lanes(true); });
        }
      });
    }
  });
}

void SlowPath::on_silent(SessionRef session, Duration /*silence*/) {
  hear(session, [this](Line& line) {
    line.extra_standbys = 2;
    review(line);
  });
}

void SlowPath::on_bulk(SessionRef session) {
  hear(session, [this](Line& line) {
    world_.count(Seen::spreads);
    line.spread = true;
    review(line);
  });
}

void SlowPath::on_busy(SessionRef session, LaneId /*lane*/) {
  hear(session, [this](Line& line) {
    line.busy = true;
    review(line);
  });
}

void SlowPath::on_closed(SessionRef session, LaneId lane, std::optional<Error> failure) {
  world_.trace("{} lane {} is given up: {}", process_.name(), lane,
               failure ? failure->detail() : "no blame");
  hear(session, [this, lane, failed = failure.has_value()](Line& line) {
    const LaneRecord record = line.lanes.extract(lane).mapped();
    const bool stillborn =
        line.dials && !record.answered && record.config.admin_state == AdminState::serve;
    if (!line.ending && (failed || stillborn)) {
      note_failure(pairs_.at(record.rails));
    }
    review();
  });
}

void SlowPath::park(SessionRef session) {
  hear(session, [this](Line& line) {
    world_.trace("{} session {} is parked", process_.name(), line.number);
    world_.count(Seen::parks);
    line.parked = true;
    line.spread = false;
    review(line);
  });
}

void SlowPath::evict(std::uint32_t number) {
  constexpr Duration time_to_drain = 250ms;  // the connection manager's
  Line& line = line_of(number);
  if (line.ending || line.lanes.empty()) {
    return;
  }
  world_.trace("{} evicts session {}", process_.name(), number);
  world_.count(Seen::evictions);
  const auto park_now = [](SlowPath& connector, Line& its_line) {
    if (!its_line.lanes.empty()) {
      its_line.parked = true;
      its_line.spread = false;
      connector.review(its_line);
    }
  };
  if (line.dials) {
    park_now(*this, line);
  } else {
    signal_peer([peer = peer_, number, park_now] { park_now(*peer, peer->line_of(number)); });
  }
  world_.after(time_to_drain, [this, &line, last = line.lanes.rbegin()->first] {
    for (auto& [id, lane] : line.lanes) {
      if (id <= last && line.session) {
        close_lane(line, id, lane);
      }
    }
  });
}

void SlowPath::reopen(SessionRef session) {
  hear(session, [this](Line& line) {
    world_.trace("{} session {} asks for a lane", process_.name(), line.number);
    line.needs_lane = true;
    if (line.dials) {
      line.parked = false;
      review(line);
    } else {
      signal_peer([peer = peer_, number = line.number] {
        peer->on_peer_has_no_lane(peer->line_of(number));
      });
    }
  });
}

void SlowPath::on_peer_has_no_lane(Line& line) {
  constexpr Duration crossing_time = 500ms;  // the connection manager's
  if (!line.session) {
    return;
  }
  for (auto& [id, lane] : line.lanes) {
    if (lane.config.admin_state == AdminState::serve &&
        lane.config.attributes.type != NetType::shm && lane.answered &&
        world_.now() > lane.first_answer + crossing_time) {
      close_lane(line, id, lane);
    }
  }
  if (!std::exchange(line.parked, false)) {
    process_.post([session = *line.session] { session->check_lanes(true); });
  }
  review(line);
}

void SlowPath::forget(SessionRef session, bool tell_peer) {
  hear(session, [this, tell_peer](Line& line) {
    line.ending = true;
    line.session.reset();
    // Otherwise a peer that dials again is refused, which comes to the same.
    Line& far = peer_->line_of(line.number);
    if ((tell_peer && !line.silenced) || !far.session) {
      signal_peer([peer = peer_, &far] { peer->end(far, Errc::closed, grace_for_lanes); });
    }
  });
}

void SlowPath::end(Line& line, Errc reason, Duration grace) {
  if (std::exchange(line.ending, true)) {
    return;
  }
  world_.after(line.lanes.empty() ? Duration{} : grace, [this, &line, reason] {
    if (line.session) {
      process_.post([session = *line.session, reason] { session->on_peer_gone(reason); });
    }
  });
}

void SlowPath::declare_dead(std::uint32_t number) { end(line_of(number), Errc::peer_lost, {}); }

void SlowPath::kill(std::uint32_t number) {
  Line& line = line_of(number);
  line.ending = line.silenced = true;
  if (line.session) {
    process_.post([session = *line.session] { session->abort(Errc::shut_down); });
  }
}

void SlowPath::await(std::unique_ptr<Revocation> revocation, Deadline give_up) {
  const Duration wait = world_.random.scale(10us, 10ms);
  world_.after(wait, [this, give_up, pending = std::move(revocation)]() mutable {
    if (pending->confirmed() || world_.now() >= give_up) {
      --revocations_;
      pending.reset();
    } else {
      await(std::move(pending), give_up);
    }
  });
}

bool SlowPath::is_gone(std::uint32_t number) const { return !lines_.at(number).session; }

bool SlowPath::is_waiting() const {
  return revocations_ != 0 || std::ranges::any_of(lines_, [](const auto& entry) {
           return entry.second.needs_lane && !entry.second.ending;
         });
}

bool SlowPath::has_recovered() const {
  const auto works = [](const LaneState* path) {
    return path != nullptr && path->state == LaneState::State::working && !path->drain &&
           !path->config.attributes.failed;
  };
  return std::ranges::all_of(lines_, [&](const auto& entry) {
    const Line& line = entry.second;
    const auto is_served = [&](RailPair rails) {
      return pairs_.at(rails).width(line.busy) ==
             std::ranges::count_if(line.lanes, [&](const auto& lane) {
               return lane.second.rails == rails && works(process_.port->find(lane.first)) &&
                      works(peer_->process_.port->find(lane.first));
             });
    };
    return !line.dials || line.ending || line.parked ||
           std::ranges::all_of(wanted(line), is_served);
  });
}

}  // namespace railyard::sim
