#pragma once

#include "sim/rig.hpp"

namespace railyard::sim {

/// Plays one seed: two processes at work while things go wrong, and then while all is well.
class Director : Immovable {
 public:
  /// Some seeds lean towards what an even draw seldom reaches.
  enum class Theme : std::uint8_t { none, late_writes, late_reads, fragments, all_together };

  Director(World& world, Equipment& equipment);

  /// False if the equipment is unfit for another run.
  bool play();

 private:
  enum class Mishap : std::uint8_t {
    cut,
    one_way,
    narrow,
    noise,
    slowness,
    flow_control,
    link_down,
    removal,
    priority,
    drill,
    pause,
    eviction,
    close,
    shutdown,
    death,
    restart,
  };

  void take_turn();
  [[nodiscard]] bool had_all_together() const;
  void await_recovery();
  void strike();
  void impair(Side& side, Rail& rail, std::string_view what,
              std::initializer_list<unsigned Rail::*> faults, bool noticed);
  void drill(Side& side, Rail& rail);
  void heal_later(Function<void()> cure);
  void declare_dead(Party& party);
  void restart(Side& side);
  void reconnect();

  World& world_;
  Random& random_;
  Theme theme_;
  std::vector<Rail> rails_;
  Rig rig_;
  std::vector<Mishap> mishaps_;
  unsigned mishap_percent_;
  Duration longest_mishap_;
  std::size_t turns_left_;
  unsigned unhealed_ = 0;
};

}  // namespace railyard::sim
