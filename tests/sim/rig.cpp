#include "sim/rig.hpp"

#include <malloc.h>

#include <algorithm>

#include <railyard/log.hpp>

#include "lcore/eal.hpp"
#include "session/session_core.hpp"

namespace railyard::sim {
namespace {

constexpr std::size_t most_steps = 2'000'000;

}  // namespace

Equipment::Equipment() {
  set_log_level(LogLevel::error);
  or_throw(start_eal());
  // Each run has new key tables. Mapped afresh, their pages need no zeroing.
  ::mallopt(M_PERTURB, 0);  // Meson turns it on.
  ::mallopt(M_MMAP_THRESHOLD, 6 * mib);
  ::mallopt(M_TRIM_THRESHOLD, 6 * mib);
  for (Mapping& arena : arenas_) {
    arena = or_throw(Mapping::of(or_throw(create_shared_memory("arena", Memory::arena_size)),
                                 Memory::arena_size));
  }
}

Worker& Equipment::worker(std::size_t side, std::size_t profile) {
  std::optional<Worker>& worker = workers_.at(side).at(profile);
  return worker ? *worker : worker.emplace(profile);
}

Side::Side(World& world, Fabric& fabric, Equipment& equipment, std::size_t index,
           std::vector<Rail> rails, bool has_backlog)
    : process{world, index == 0 ? 'A' : 'B',
              equipment.worker(index, Worker::draw_profile(world.random, has_backlog)),
              std::move(rails), world.random.one_of<Duration>({1us, 1us, 20us, 300us})},
      slow_path(world, fabric, process),
      memory(world, process, equipment.arena(index)) {}

Rig::Rig(World& world, Equipment& equipment, const std::vector<Rail>& rails, const Mix& mix)
    : world_(world), ledger(world), workload(world, ledger, mix) {
  for (const Rail& rail : rails) {
    world.trace("rail {} is on {}: {} ns, {} MB/s, room for {} bytes, {}% loss", rail.id,
                rail.net.to_string(), rail.latency.count(), rail.bytes_per_microsecond, rail.room,
                rail.loss_percent);
  }
  for (const std::size_t index : {0U, 1U}) {
    Side& side = sides.emplace_back(world, fabric_, equipment, index, rails, mix.has_backlog);
    side.process.worker.application = &workload;
    side.process.nic.in_mid_read = [this, index](const std::byte* source) {
      freeze(sides[index].process, sides[1 - index].process, source);
    };
  }
  SlowPath::introduce(sides[0].slow_path, sides[1].slow_path);
}

Rig::~Rig() {
  world_.drop_events();
  // The workers outlive the run, and must get no mail about its regions.
  for (Side& side : sides) {
    side.process.worker.memory->on_region_lost = {};
  }
}

Side& Rig::side_of(const Party& party) { return sides[party.process == &sides[0].process ? 0 : 1]; }

Party& Rig::open_session(std::size_t connector) {
  Side& from = sides[connector];
  Side& to = sides[1 - connector];
  Party& party = workload.add_session(from.process, from.memory, to.process, to.memory);
  world_.trace("{} opens session {}", from.process.name(), party.number);
  party.session = from.slow_path.connect(party.number);
  return party;
}

/// What the closing side has accepted is still owed its time, unless the other side ends first.
void Rig::close(Party& party, Duration time) {
  world_.trace("{} closes session {}", party.process->name(), party.number);
  party.safe_until = std::min(party.safe_until, world_.now() + time);
  party.other->safe_until = std::min(party.other->safe_until, world_.now());
  party.process->act(true, [&] { party.session.close(world_.now() + time); });
}

void Rig::refuse_calls(Party& party) {
  world_.trace("{} refuses calls in session {}", party.process->name(), party.number);
  party.draining = true;
  party.other->safe_until = std::min(party.other->safe_until, world_.now());
  party.process->act(true, [&] { Access::core(party.session)->begin_drain(); });
}

void Rig::shut_down(Party& party, Duration time) {
  world_.trace("{} shuts session {} down", party.process->name(), party.number);
  party.safe_until = std::min(party.safe_until, world_.now() + time);
  party.process->post([&party, deadline = world_.now() + time] {
    Access::core(party.session)->begin_close(deadline, Errc::shut_down);
  });
}

/// The reader stops in the middle of a copy, inside its poll, while the network and the buffer's
/// owner go on. Events wait, since any of them might enter the reader's worker.
void Rig::freeze(Process& reader, Process& owner, const std::byte* source) {
  if (has_frozen_ || !reader.host().polling() || !workload.draw_freeze()) {
    return;
  }
  const Duration too_long = std::min<Duration>(owner.host().settings().fence_timeout, 100ms) + 5ms;
  const Duration time = world_.random.chance(50) ? too_long : world_.random.scale(10us, 5ms);
  const Deadline thaw = world_.now() + time;
  world_.trace("{} freezes in a read for {} us", reader.name(), time / 1us);
  world_.count(Seen::frozen_reads);
  has_frozen_ = true;
  reader.pause(time);
  workload.give_up(source);
  for (std::size_t steps = 0; steps < most_steps; ++steps) {
    End* const end = fabric_.next();
    const Deadline packet_due = end != nullptr ? end->due() : no_deadline;
    const Deadline next = std::min({packet_due, owner.next_poll(), thaw});
    world_.advance_to(next);
    if (next == thaw) {
      break;
    }
    next == packet_due ? fabric_.advance(*end) : owner.poll();
  }
  has_frozen_ = false;
}

/// Jumps to whatever is next, and does it. False if nothing ever is.
bool Rig::step() {
  End* const end = fabric_.next();
  const std::array times = {world_.next_event(), end != nullptr ? end->due() : no_deadline,
                            sides[0].process.next_poll(), sides[1].process.next_poll()};
  const auto* const first = std::ranges::min_element(times);
  if (*first == no_deadline) {
    return false;
  }
  world_.advance_to(*first);
  if (first == times.data()) {
    world_.run_event();
  } else if (first == &times[1]) {
    fabric_.advance(*end);
  } else {
    Process& process = sides[first == &times[2] ? 0 : 1].process;
    process.poll();
    workload.check_budgets(process);
  }
  // A stray write stays until the end of the run, so only a replay needs to know its moment.
  if (world_.tracing() && !world_.broken()) {
    sides[0].memory.check_all();
    sides[1].memory.check_all();
  }
  return true;
}

bool Rig::run_until(const Function<bool()>& condition) {
  const Deadline limit = world_.now() + patience;
  for (std::size_t steps = 0; !world_.broken() && !condition(); ++steps) {
    if (world_.now() > limit || steps > most_steps || !step()) {
      for (const Side& side : sides) {
        side.process.port->trace_lanes();
      }
      return false;
    }
  }
  return true;
}

/// Null if nothing is.
const char* Rig::unfinished() {
  const auto lingers = [this](const Party& party) {
    return party.safe_until != no_deadline && !side_of(party).slow_path.is_gone(party.number);
  };
  const auto waits_unseen = [this](const Party& party) {
    return workload.tags().awaits_peer(party) &&
           !side_of(party).slow_path.awaits_peer(party.number);
  };
  if (ledger.first_open() != nullptr) {
    return "an operation never ended";
  }
  if (std::ranges::any_of(workload.parties, lingers)) {
    return "a session never went down";
  }
  if (sides[0].slow_path.is_waiting() || sides[1].slow_path.is_waiting()) {
    return "a session asked for a lane, and never said that it had one";
  }
  if (std::ranges::any_of(workload.parties, waits_unseen)) {
    return "a receive or an offer waits for a peer that the keepalive takes for idle";
  }
  return workload.awaits_writable() ? "no `writable` followed \"try again\""
                                    : workload.tags().unfinished();
}

void Rig::await_calm() {
  if (!run_until([this] { return unfinished() == nullptr; })) {
    if (const Operation* const op = ledger.first_open()) {
      world_.require(false, "liveness: {} never ended", *op);
    }
    world_.require(false, "liveness: {}", unfinished());
  }
}

bool Rig::clear_up() {
  workload.wind_down();
  for (Party& party : workload.parties) {
    party.safe_until = World::epoch;
    side_of(party).slow_path.kill(party.number);
  }
  // To the last packet, which may be a late write.
  const auto run_out = [this] {
    for (std::size_t steps = 0; steps < most_steps && step(); ++steps) {
    }
  };
  run_out();
  workload.tags().expect_stop();
  for (Side& side : sides) {
    side.process.act(true, [&] { side.process.host().receives().clear(); });
  }
  run_out();
  workload.tags().check_all();
  for (const Side& side : sides) {
    side.memory.check_all();
    side.memory.check_tallies();
  }
  workload.parties.clear();
  return std::ranges::all_of(sides, [](Side& side) { return side.process.check_for_leaks(); });
}

}  // namespace railyard::sim
