#include "sim/director.hpp"

#include <algorithm>

namespace railyard::sim {
namespace {

constexpr std::size_t most_sessions = 5;

using Theme = Director::Theme;

Theme draw_theme(Random& random) {
  using enum Theme;
  if (const std::uint64_t percentile = random.below(100); percentile < 70) {
    return percentile < 6 ? all_together : none;
  }
  return random.one_of({late_writes, late_writes, late_reads, fragments});
}

NetType draw_type(Random& random, Theme theme, std::uint16_t id) {
  using enum NetType;
  if (theme == Theme::late_writes) {
    return id == 0 ? o2ib : random.one_of({o2ib, o2ib, efa, tcp});
  }
  if (theme == Theme::late_reads && id == 0) {
    return shm;
  }
  if (theme == Theme::fragments) {
    return id == 0 ? random.one_of({shm, tcp, tcp, tcp}) : random.one_of({o2ib, efa, dpdk, tcp});
  }
  return id == 0 && random.chance(20) ? shm
                                      : random.one_of({o2ib, o2ib, efa, dpdk, dpdk, tcp, tcp});
}

Mix draw_mix(Random& random, Theme theme) {
  Mix mix = Mix::draw(random);
  if (theme == Theme::late_reads) {
    mix.largest = std::max(mix.largest, 200 * kib);
    mix.freeze_percent = 50;
    mix.call_after_put_percent = 70;
    mix.window_keys = 2;
    mix.most_windows = 1;
  }
  if (theme == Theme::late_writes || theme == Theme::late_reads) {
    mix.deeds.insert(mix.deeds.end(), 2 * mix.deeds.size(), Deed::put);
    mix.follow_ups = 60;
  } else if (theme == Theme::fragments) {
    mix.largest = std::max(mix.largest, 80 * kib);
  } else if (theme == Theme::all_together) {
    for (const Deed deed : {Deed::tagged, Deed::atomic, Deed::put, Deed::get}) {
      mix.deeds.insert(mix.deeds.end(), 6, deed);
    }
    mix.deeds.push_back(Deed::take_back);
    mix.lease_percent = std::max(mix.lease_percent, 50U);
    mix.has_backlog = true;
  }
  return mix;
}

/// Rails of one net can also reach each other crosswise.
std::vector<Rail> draw_rails(Random& random, Theme theme) {
  std::vector<Rail> rails;
  const unsigned count = random.one_of({theme == Theme::none ? 1U : 2U, 2U, 2U, 2U, 3U, 3U, 4U});
  while (rails.size() < count) {
    const auto id = static_cast<std::uint16_t>(rails.size());
    const bool twin =
        id != 0 && !rails.back().is(NetType::shm) && theme == Theme::none && random.chance(40);
    Rail rail = Rail::draw(random, twin ? rails.back().net.type : draw_type(random, theme, id), id);
    // TCP is the last choice, unless the operator says otherwise.
    rail.priority = theme == Theme::fragments && id != 0 ? 1 : 0;
    if (twin && random.chance(50)) {
      rail.net = rails.back().net;
      rail.capabilities = rails.back().capabilities;
    }
    rails.push_back(rail);
  }
  return rails;
}

}  // namespace

Director::Director(World& world, Equipment& equipment)
    : world_(world),
      random_(world.random),
      theme_(draw_theme(random_)),
      rails_(draw_rails(random_, theme_)),
      rig_(world, equipment, rails_, draw_mix(random_, theme_)),
      mishap_percent_(random_.one_of({3U, 8U, 15U, 25U})),
      longest_mishap_(random_.one_of<Duration>({10ms, 100ms, 100ms, 1s})),
      turns_left_(random_.between(10, 80)) {
  using enum Mishap;
  mishaps_.assign(theme_ == Theme::none ? 1 : 6, random_.one_of({cut, one_way, link_down}));
  mishaps_.insert(mishaps_.end(), theme_ == Theme::all_together ? 4 : 0, eviction);
  for (const Mishap mishap : {cut, one_way, narrow, noise, slowness, flow_control, link_down,
                              removal, priority, Mishap::drill, pause, eviction}) {
    mishaps_.insert(mishaps_.end(), random_.one_of({0U, 0U, 2U}), mishap);
  }
  for (const Mishap mishap : {Mishap::close, Mishap::shutdown, death, Mishap::restart}) {
    mishaps_.insert(mishaps_.end(), random_.chance(15) ? 1 : 0, mishap);
  }
}

bool Director::play() {
  for (int count = random_.chance(15) ? 2 : 1; count > 0; --count) {
    rig_.open_session(random_.below(2));
  }
  world_.after(random_.scale(10us, 30ms), [this] { take_turn(); });
  world_.require(rig_.run_until([this] { return turns_left_ == 0 && unhealed_ == 0; }),
                 "liveness: the workers spin");
  turns_left_ = 0;
  world_.trace("all is well from here on");
  rig_.await_calm();
  if (random_.chance(20)) {
    await_recovery();
    rig_.workload.act();
    rig_.await_calm();
  }

  rig_.workload.wind_down();
  rig_.workload.tags().receive_the_rest();
  rig_.await_calm();
  for (std::size_t index = 0; index < rig_.workload.parties.size(); index += 2) {
    Party& party = rig_.workload.parties[index + random_.below(2)];
    rig_.close(party.session ? party : *party.other, 2 * Rig::patience);
  }
  rig_.await_calm();
  world_.count(Seen::all_together, had_all_together() ? 1 : 0);
  return rig_.clear_up();
}

bool Director::had_all_together() const {
  constexpr std::array all = {Seen::receives, Seen::atomics_over_failovers, Seen::leased_transfers,
                              Seen::backlogs, Seen::evictions};
  return std::ranges::all_of(all, [this](Seen what) { return world_.has_seen(what); });
}

/// Most turns follow closely, so that mishaps strike while something is on its way.
void Director::take_turn() {
  if (turns_left_ == 0) {
    return;
  }
  random_.chance(mishap_percent_) ? strike() : rig_.workload.act();
  if (--turns_left_ != 0) {
    Duration longest = 200us;
    if (!random_.chance(85)) {
      longest = random_.chance(85) ? 10ms : 150ms;
    }
    world_.after(random_.scale(longest / 200, longest), [this] { take_turn(); });
  }
}

void Director::await_recovery() {
  const auto has_recovered = [this] {
    return rig_.sides[0].slow_path.has_recovered() && rig_.sides[1].slow_path.has_recovered();
  };
  // A look costs more than a step does.
  Deadline next_look{};
  rig_.run_until([&] {
    if (world_.now() < next_look) {
      return false;
    }
    next_look = world_.now() + 20ms;
    return has_recovered();
  });
  world_.require(has_recovered(), "liveness: a rail that works again got no lane");
}

void Director::strike() {
  Side& side = random_.among(rig_.sides);
  Rail& rail = random_.chance(50)
                   ? *std::ranges::max_element(side.process.rails, {}, &Rail::busy_until)
                   : random_.among(side.process.rails);
  Party& party = random_.among(rig_.workload.parties);
  const bool can_end = rig_.workload.parties.size() < 2 * most_sessions;
  switch (random_.among(mishaps_)) {
    case Mishap::cut:
      impair(side, rail, "cut", {&Rail::mute, &Rail::deaf}, false);
      break;
    case Mishap::one_way:
      impair(side, rail, "mute", {&Rail::mute}, false);
      break;
    case Mishap::narrow:
      impair(side, rail, "narrow", {&Rail::narrow}, false);
      break;
    case Mishap::noise:
      impair(side, rail, "noisy", {&Rail::noisy}, false);
      break;
    case Mishap::slowness:
      impair(side, rail, "slow", {&Rail::slow}, false);
      break;
    case Mishap::flow_control:
      if (!rail.is(NetType::shm)) {
        const Duration time = random_.scale(100us, longest_mishap_);
        world_.trace("{} rail {} is paused for {} us", side.process.name(), rail.id, time / 1us);
        rail.paused_until = std::max(rail.paused_until, world_.now() + time);
      }
      break;
    case Mishap::link_down:
      impair(side, rail, "down", {&Rail::down}, true);
      break;
    case Mishap::removal:
      impair(side, rail, "removed", {&Rail::removed}, true);
      break;
    case Mishap::priority:
      rail.priority = random_.one_of({0U, 1U, 2U});
      world_.trace("{} rail {} has priority {}", side.process.name(), rail.id, rail.priority);
      side.slow_path.on_rails_changed();
      break;
    case Mishap::drill:
      drill(side, rail);
      break;
    case Mishap::eviction:
      rig_.side_of(party).slow_path.evict(party.number);
      break;
    case Mishap::pause: {
      const Duration time = random_.scale(100us, longest_mishap_);
      world_.trace("{} pauses for {} us", side.process.name(), time / 1us);
      world_.count(Seen::pauses);
      side.process.pause(time);
      break;
    }
    case Mishap::close:
      if (can_end && party.session) {
        world_.count(Seen::closes);
        rig_.close(party, random_.chance(50) ? random_.scale(1us, 100ms) : 10s);
        reconnect();
      }
      break;
    case Mishap::shutdown:
      if (can_end && party.session) {
        world_.count(Seen::shutdowns);
        rig_.refuse_calls(party);
        heal_later([this, &party] { rig_.shut_down(party, random_.scale(1us, 10s)); });
        reconnect();
      }
      break;
    case Mishap::death:
      if (can_end) {
        declare_dead(party);
      }
      break;
    case Mishap::restart:
      if (can_end) {
        restart(side);
      }
      break;
  }
}

void Director::heal_later(Function<void()> cure) {
  ++unhealed_;
  world_.after(random_.scale(longest_mishap_ / 100, longest_mishap_),
               [this, task = std::move(cure)] {
                 --unhealed_;
                 task();
               });
}

void Director::impair(Side& side, Rail& rail, std::string_view what,
                      std::initializer_list<unsigned Rail::*> faults, bool noticed) {
  const auto change = [this, &side, &rail, what, noticed, all = std::vector(faults)](bool begins) {
    world_.trace("{} rail {} is {}{}", side.process.name(), rail.id, begins ? "" : "no longer ",
                 what);
    for (const auto fault : all) {
      begins ? ++(rail.*fault) : --(rail.*fault);
    }
    if (noticed) {
      side.slow_path.on_rails_changed();
    }
  };
  change(true);
  heal_later([change] { change(false); });
}

void Director::drill(Side& side, Rail& rail) {
  const auto set = [this, &side, &rail](const Fault& fault) {
    world_.trace("{} rail {} drops {} and delays by {} us", side.process.name(), rail.id,
                 fault.drop_share, fault.delay / 1us);
    rail.drill = fault;
    side.slow_path.on_rails_changed();
  };
  set({random_.one_of({0.0, 0.1, 0.5, 1.0}),
       random_.chance(50) ? random_.scale(10us, 20ms) : Duration{}});
  heal_later([set] { set({}); });
}

void Director::declare_dead(Party& party) {
  world_.trace("{} takes its peer in session {} for dead", party.process->name(), party.number);
  world_.count(Seen::deaths);
  party.safe_until = party.other->safe_until = world_.now();
  rig_.side_of(party).slow_path.declare_dead(party.number);
  heal_later([this, &party] { rig_.side_of(*party.other).slow_path.declare_dead(party.number); });
  reconnect();
}

void Director::restart(Side& side) {
  world_.trace("{} restarts", side.process.name());
  world_.count(Seen::restarts);
  for (Party& party : rig_.workload.parties) {
    party.safe_until = world_.now();
    if (party.process == &side.process) {
      side.slow_path.kill(party.number);
      heal_later(
          [this, &party] { rig_.side_of(*party.other).slow_path.declare_dead(party.number); });
    }
  }
  ++side.process.worker.memory->incarnation;
  reconnect();
}

void Director::reconnect() {
  if (random_.chance(90)) {
    rig_.open_session(random_.below(2));
  }
}

}  // namespace railyard::sim
