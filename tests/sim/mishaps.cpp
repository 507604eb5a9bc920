// What a run's network is like, and what goes wrong in it.

#include "sim/run.hpp"

namespace railyard::sim {
namespace {

constexpr std::size_t most_sessions = 5;

pmd::Capabilities draw_capabilities(Random& random, NetType type) {
  pmd::Capabilities lane{
      .frame_size = pmd::standard_frame_size, .ordered = true, .lossless = true, .checked = true};
  if (type == NetType::shm) {
    lane.frame_size = 64 * kib;
    lane.durable = true;
    lane.reads = random.chance(80);
  } else if (type == NetType::o2ib) {
    lane.reads = true;
    lane.writes = random.chance(90);
  } else if (type == NetType::efa) {
    lane.ordered = lane.lossless = false;
    lane.checked = random.chance(50);
  } else {
    lane.frame_size = 64 * kib;
    lane.tail_size = random.one_of({32 * kib, 256 * kib, mib});
  }
  return lane;
}

}  // namespace

/// Both sides have the same. Rails of one net can also reach each other crosswise.
std::vector<Rail> Run::draw_rails(World& world) {
  using enum NetType;
  Random& random = world.random;
  std::vector<Rail> rails(random.one_of({1U, 2U, 2U, 2U, 3U, 3U, 4U}));
  for (std::uint16_t id = 0; Rail & rail : rails) {
    if (id != 0 && !rails[id - 1U].is(shm) && random.chance(40)) {
      rail = rails[id - 1U];
      rail.net.number = random.chance(50) ? id : rail.net.number;
    } else {
      rail.net = {id == 0 && random.chance(20) ? shm : random.one_of({o2ib, o2ib, efa, tcp, tcp}),
                  id};
      rail.capabilities = draw_capabilities(random, rail.net.type);
    }
    rail.id = id++;
    rail.latency = rail.is(shm) ? 100ns : random.scale(1us, 500us);
    rail.retry_time = rail.is(tcp) ? random.one_of({5ms, 200ms}) : random.one_of({1ms, 8ms, 67ms});
    rail.longest_fence = rail.is(o2ib) ? random.scale(10us, 20ms) : Duration{};
    rail.bytes_per_microsecond = random.scale(30, 20'000);
    rail.room = random.one_of({kib, 32 * kib, 256 * kib, 4 * mib});
    rail.loss_percent = rail.is(efa) ? random.one_of({0U, 0U, 2U}) : 0;
    world.trace("rail {} is on {}: {} ns, {} MB/s, room for {} bytes, {}% loss", rail.id,
                rail.net.to_string(), rail.latency.count(), rail.bytes_per_microsecond, rail.room,
                rail.loss_percent);
  }
  return rails;
}

void Run::draw_mishaps() {
  using enum Mishap;
  mishaps_ = {random_.one_of({cut, one_way, link_down})};
  for (const Mishap mishap : {cut, one_way, narrow, noise, slowness, link_down, removal, priority,
                              Mishap::drill, pause}) {
    mishaps_.insert(mishaps_.end(), random_.one_of({0U, 0U, 2U}), mishap);
  }
  for (const Mishap mishap : {Mishap::close, death, Mishap::restart}) {
    mishaps_.insert(mishaps_.end(), random_.chance(15) ? 1 : 0, mishap);
  }
  mishap_percent_ = random_.one_of({2U, 8U, 8U, 20U});
  longest_mishap_ = random_.one_of<Duration>({10ms, 100ms, 100ms, 1s});
}

void Run::strike() {
  Side& side = random_.among(sides_);
  Rail& rail = random_.among(side.process.rails);
  Party& party = random_.among(workload_.parties);
  const bool can_end = workload_.parties.size() < 2 * most_sessions;
  switch (random_.among(mishaps_)) {
    case Mishap::cut:
      return impair(side, rail, "cut", {&Rail::mute, &Rail::deaf}, false);
    case Mishap::one_way:
      return impair(side, rail, "mute", {&Rail::mute}, false);
    case Mishap::narrow:
      return impair(side, rail, "narrow", {&Rail::narrow}, false);
    case Mishap::noise:
      return impair(side, rail, "noisy", {&Rail::noisy}, false);
    case Mishap::slowness:
      return impair(side, rail, "slow", {&Rail::slow}, false);
    case Mishap::link_down:
      return impair(side, rail, "down", {&Rail::down}, true);
    case Mishap::removal:
      return impair(side, rail, "removed", {&Rail::removed}, true);
    case Mishap::priority:
      rail.priority = random_.one_of({0U, 1U, 2U});
      world_.trace("{} rail {} has priority {}", side.process.name(), rail.id, rail.priority);
      return side.slow_path.on_rails_changed();
    case Mishap::drill:
      return drill(side, rail);
    case Mishap::pause: {
      const Duration time = random_.scale(100us, longest_mishap_);
      world_.trace("{} pauses for {} us", side.process.name(), time / 1us);
      world_.count(Seen::pauses);
      return side.process.pause(time);
    }
    case Mishap::close:
      if (can_end && party.session) {
        world_.count(Seen::closes);
        close(party, random_.chance(50) ? random_.scale(1us, 100ms) : 10s);
        reconnect();
      }
      return;
    case Mishap::death:
      return can_end ? declare_dead(party) : void();
    case Mishap::restart:
      return can_end ? restart(side) : void();
  }
}

void Run::heal_later(Function<void()> cure) {
  ++unhealed_;
  world_.after(random_.scale(longest_mishap_ / 100, longest_mishap_),
               [this, task = std::move(cure)] {
                 --unhealed_;
                 task();
               });
}

void Run::impair(Side& side, Rail& rail, std::string_view what,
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

void Run::drill(Side& side, Rail& rail) {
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

/// What the closing side has accepted is still owed its time, unless the other side ends first.
void Run::close(Party& party, Duration time) {
  world_.trace("{} closes session {}", party.process->name(), party.number);
  party.safe_until = std::min(party.safe_until, world_.now() + time);
  party.other->safe_until = world_.now();
  party.process->act(true, [&] { party.session.close(world_.now() + time); });
}

void Run::declare_dead(Party& party) {
  world_.trace("{} takes its peer in session {} for dead", party.process->name(), party.number);
  world_.count(Seen::deaths);
  party.safe_until = party.other->safe_until = world_.now();
  side_of(party).slow_path.declare_dead(party.number);
  heal_later([this, &party] { side_of(*party.other).slow_path.declare_dead(party.number); });
  reconnect();
}

void Run::restart(Side& side) {
  world_.trace("{} restarts", side.process.name());
  world_.count(Seen::restarts);
  for (Party& party : workload_.parties) {
    party.safe_until = world_.now();
    if (party.process == &side.process) {
      side.slow_path.kill(party.number);
      heal_later([this, &party] { side_of(*party.other).slow_path.declare_dead(party.number); });
    }
  }
  ++side.process.worker.memory->incarnation;
  reconnect();
}

void Run::reconnect() {
  if (random_.chance(90)) {
    open_session();
  }
}

}  // namespace railyard::sim
