#pragma once

#include "sim/slow_path.hpp"
#include "sim/workload.hpp"

namespace railyard::sim {

/// What is too costly to make for each run. A run leaves no trace in it.
class Equipment : Immovable {
 public:
  Equipment();

  Worker& worker(std::size_t side, std::size_t profile);
  MutableBytes arena(std::size_t side) { return arenas_.at(side).bytes(); }

 private:
  std::array<std::array<std::optional<Worker>, Worker::profiles>, 2> workers_;
  std::array<Mapping, 2> arenas_;
};

struct Side {
  Side(World& world, Fabric& fabric, Equipment& equipment, std::size_t index,
       std::vector<Rail> rails, bool has_backlog);

  Process process;
  SlowPath slow_path;
  Memory memory;
};

/// Two processes with the same rails, and the loop that steps them.
class Rig : Immovable {
  World& world_;
  Fabric fabric_;

 public:
  /// What anything may take once nothing is wrong. Retries back off for seconds.
  static constexpr Duration patience = 15s;

  Rig(World& world, Equipment& equipment, const std::vector<Rail>& rails, const Mix& mix);
  ~Rig();

  Side& side_of(const Party& party);
  /// Returns the connector's party.
  Party& open_session(std::size_t connector);
  void close(Party& party, Duration time);
  /// The two steps that a shutdown takes with each session.
  void refuse_calls(Party& party);
  void shut_down(Party& party, Duration time);

  /// False if it runs out of patience. It also ends when a promise is broken.
  bool run_until(const Function<bool()>& condition);
  /// Everything that is under way must end.
  void await_calm();
  /// Ends all sessions and makes the last checks. False if the equipment is unfit for another run.
  bool clear_up();

  std::deque<Side> sides;
  Ledger ledger;
  Workload workload;

 private:
  bool step();
  void freeze(Process& reader, Process& owner, const std::byte* source);
  const char* unfinished();

  bool has_frozen_ = false;
};

}  // namespace railyard::sim
