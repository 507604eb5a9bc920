#pragma once

#include "connect/rail_set.hpp"

namespace railyard {

PathAttributes attributes_of(const pmd::RailInfo& local, const Position& position,
                             const Health& link_health, const pmd::RailInfo& remote,
                             const Health& health);

/// A local rail and a rail of one peer on the same net, and how they have fared together.
struct Path {
  /// Takes over the present state of its local rail, which `info` describes.
  void follow(const LocalRail& rail, pmd::RailInfo info);

  /// What its lanes should do, as far as the rails decide that.
  [[nodiscard]] LaneConfig config() const;
  [[nodiscard]] bool up() const { return local.up && remote.up; }
  [[nodiscard]] bool leaving() const { return local.leaving || remote.leaving; }
  [[nodiscard]] std::string name() const;
  /// How many lanes a session should have on it: from the start, or else once one is busy.
  [[nodiscard]] unsigned width(bool busy) const;

  pmd::RailInfo local{};
  pmd::RailInfo remote{};
  Position position{};
  Health link_health{};  ///< of the local rail alone
  Fault fault{};
  bool advertised = false;
  /// A lane has connected since the last node info, so the peer's rail is up whatever that said.
  bool revived = false;

  Health health{};
  bool tried = false;
  std::optional<Error> last_failure{};
  Deadline next_probe{};
  bool connects = false;  ///< a lane has been connected since the last failure
  Deadline reached_at{};  ///< when the peer's host last answered an attempt
  Deadline proven_at{};   ///< when a lane last answered a full-size probe
  std::optional<Error> last_refusal{};
  unsigned lanes = 0;
};

}  // namespace railyard
