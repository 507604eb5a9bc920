#pragma once

#include "sim/slow_path.hpp"
#include "sim/workload.hpp"

namespace railyard::sim {

/// What is too costly to make for each run. A run leaves no trace in it.
class Equipment : Immovable {
 public:
  Worker& worker(std::size_t side, std::size_t profile);
  MutableBytes arena(std::size_t side);

 private:
  std::array<std::array<std::optional<Worker>, Worker::profiles>, 2> workers_;
  std::array<Buffer, 2> arenas_;
};

/// One seed: two processes at work while things go wrong, and then while all is well.
class Run : Immovable {
 public:
  Run(World& world, Equipment& equipment);
  ~Run() { world_.drop_events(); }

  void play();
  /// False if the equipment is not fit for another run.
  bool clear_up();

 private:
  struct Side {
    Side(World& world, Fabric& fabric, Equipment& equipment, std::size_t index,
         std::vector<Rail> rails);

    Process process;
    SlowPath slow_path;
    Memory memory;
  };
  enum class Mishap : std::uint8_t {
    cut,
    one_way,
    narrow,
    noise,
    slowness,
    link_down,
    removal,
    priority,
    drill,
    pause,
    close,
    death,
    restart,
  };

  // run.cpp.
  bool step();
  template <class Condition>
  bool run_until(const Condition& condition);
  void direct();
  void open_session();
  Side& side_of(const Party& party);
  [[nodiscard]] bool is_gone(const Party& party) const;
  void await_calm();

  // mishaps.cpp.
  static std::vector<Rail> draw_rails(World& world);
  void draw_mishaps();
  void strike();
  void impair(Side& side, Rail& rail, std::string_view what,
              std::initializer_list<unsigned Rail::*> faults, bool noticed);
  void drill(Side& side, Rail& rail);
  void heal_later(Function<void()> cure);
  void close(Party& party, Duration patience);
  void declare_dead(Party& party);
  void restart(Side& side);
  void reconnect();

  World& world_;
  Random& random_;
  Fabric fabric_;
  std::deque<Side> sides_;
  Ledger ledger_;
  Workload workload_;
  std::vector<Mishap> mishaps_;
  unsigned mishap_percent_ = 0;
  unsigned unhealed_ = 0;
  Duration longest_mishap_{};
  std::size_t turns_left_;
  std::size_t steps_ = 0;
};

}  // namespace railyard::sim
