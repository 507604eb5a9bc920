#include "sim/run.hpp"

#include <algorithm>

namespace railyard::sim {
namespace {

// What anything may take once nothing is wrong. Retries back off for seconds.
constexpr Duration patience = 15s;
constexpr std::size_t most_steps = 2'000'000;

}  // namespace

Worker& Equipment::worker(std::size_t side, std::size_t profile) {
  std::optional<Worker>& worker = workers_.at(side).at(profile);
  return worker ? *worker : worker.emplace(profile);
}

MutableBytes Equipment::arena(std::size_t side) {
  arenas_.at(side).resize(Memory::arena_size);
  return arenas_.at(side);
}

Run::Side::Side(World& world, Fabric& fabric, Equipment& equipment, std::size_t index,
                std::vector<Rail> rails)
    : process(world, index == 0 ? 'A' : 'B',
              equipment.worker(index, world.random.below(Worker::profiles)), std::move(rails)),
      slow_path(world, fabric, process),
      memory(world, process, equipment.arena(index)) {}

Run::Run(World& world, Equipment& equipment)
    : world_(world),
      random_(world.random),
      ledger_(world),
      workload_(world, ledger_),
      turns_left_(random_.between(10, 70)) {
  const std::vector<Rail> rails = draw_rails(world);
  for (const std::size_t index : {0U, 1U}) {
    sides_.emplace_back(world, fabric_, equipment, index, rails).process.worker.application =
        &workload_;
  }
  SlowPath::introduce(sides_[0].slow_path, sides_[1].slow_path);
  draw_mishaps();
}

Run::Side& Run::side_of(const Party& party) {
  return sides_[party.process == &sides_[0].process ? 0 : 1];
}

bool Run::is_gone(const Party& party) const {
  return sides_[0].slow_path.is_gone(party.number) && sides_[1].slow_path.is_gone(party.number);
}

void Run::open_session() {
  const std::size_t first = random_.below(2);
  Side& from = sides_[first];
  Side& to = sides_[1 - first];
  Party& party = workload_.add_session(from.process, from.memory, to.process, to.memory);
  world_.trace("{} opens session {}", from.process.name(), party.number);
  party.session = from.slow_path.connect(party.number);
}

/// Jumps to whatever is next, and does it. False if nothing ever is.
bool Run::step() {
  End* const end = fabric_.next();
  const std::array times = {world_.next_event(), end != nullptr ? end->due() : no_deadline,
                            sides_[0].process.next_poll(), sides_[1].process.next_poll()};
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
    Process& process = sides_[first == &times[2] ? 0 : 1].process;
    process.poll();
    workload_.check_budgets(process);
  }
  // A stray write stays until the end of the run, so only a replay needs to know its moment.
  if (world_.tracing() && !world_.broken()) {
    sides_[0].memory.check_all();
    sides_[1].memory.check_all();
  }
  return true;
}

template <class Condition>
bool Run::run_until(const Condition& condition) {
  const Deadline limit = world_.now() + patience;
  while (!condition()) {
    if (world_.now() > limit || ++steps_ > most_steps || !step()) {
      for (const Side& side : sides_) {
        side.process.port->trace_lanes();
      }
      return false;
    }
  }
  return true;
}

/// Most turns follow closely, so that mishaps strike while something is on its way.
void Run::direct() {
  if (turns_left_ == 0) {
    return;
  }
  random_.chance(mishap_percent_) ? strike() : workload_.act();
  if (--turns_left_ != 0) {
    const Duration longest = random_.chance(85) ? 200us : random_.chance(85) ? 10ms : 150ms;
    world_.after(random_.scale(longest / 200, longest), [this] { direct(); });
  }
}

void Run::play() {
  for (int count = random_.chance(15) ? 2 : 1; count > 0; --count) {
    open_session();
  }
  world_.after(random_.scale(10us, 30ms), [this] { direct(); });
  const bool played =
      run_until([this] { return world_.broken() || (turns_left_ == 0 && unhealed_ == 0); });
  world_.require(played, "liveness: the workers spin");
  world_.trace("all is well from here on");
  await_calm();

  if (random_.chance(20)) {
    // Checking costs more than a step does.
    Deadline next_look{};
    const auto has_recovered = [this] {
      return sides_[0].slow_path.has_recovered() && sides_[1].slow_path.has_recovered();
    };
    const bool recovered = run_until([&] {
      if (world_.now() < next_look) {
        return false;
      }
      next_look = world_.now() + 20ms;
      return world_.broken() || has_recovered();
    });
    world_.require(recovered || has_recovered(), "liveness: a rail that works again got no lane");
    workload_.act();
    await_calm();
  }

  workload_.wind_down();
  for (std::size_t index = 0; index < workload_.parties.size() && !world_.broken(); index += 2) {
    Party& party = workload_.parties[index + random_.below(2)];
    close(party.session ? party : *party.other, patience * 2);
  }
  await_calm();
}

void Run::await_calm() {
  const auto lingers = [this](const Party& party) {
    return party.safe_until != no_deadline && !is_gone(party);
  };
  const auto unfinished = [&]() -> const char* {
    if (ledger_.first_open() != nullptr) {
      return "an operation never ended";
    }
    if (std::ranges::any_of(workload_.parties, lingers)) {
      return "a session never went down";
    }
    if (sides_[0].slow_path.is_waiting() || sides_[1].slow_path.is_waiting()) {
      return "a session asked for a lane, and never said that it had one";
    }
    return workload_.awaits_writable() ? "no `writable` followed \"try again\"" : nullptr;
  };
  if (!run_until([&] { return world_.broken() || unfinished() == nullptr; })) {
    if (const Operation* const op = ledger_.first_open()) {
      world_.require(false, "liveness: {} never ended", *op);
    }
    world_.require(false, "liveness: {}", unfinished());
  }
}

bool Run::clear_up() {
  turns_left_ = 0;
  steps_ = 0;
  workload_.wind_down();
  for (Party& party : workload_.parties) {
    party.safe_until = World::epoch;
    side_of(party).slow_path.kill(party.number);
  }
  // To the last packet, which may be a late write.
  constexpr std::size_t most_last_steps = 100'000;
  while (step() && ++steps_ < most_last_steps) {
  }
  for (Side& side : sides_) {
    side.memory.check_all();
  }
  workload_.parties.clear();
  return std::ranges::all_of(sides_, [](Side& side) { return side.process.check_for_leaks(); });
}

}  // namespace railyard::sim
