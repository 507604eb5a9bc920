#pragma once

// The one table of what a node counts, behind JSON, telemetry, Prometheus and the manual.

#include <string_view>
#include <vector>

#include <railyard/status.hpp>

namespace railyard {

struct LaneCounters;

struct Figure {
  enum class Kind : std::uint8_t {
    counter,  ///< only rises
    gauge,
  };

  std::string_view name;
  Kind kind = Kind::counter;
  std::uint64_t value = 0;
  std::string_view help;
};

using Figures = std::vector<Figure>;

Figures figures_of(const NodeStatus& node);
Figures figures_of(const NodeStatus::Rail& rail);
Figures figures_of(const NodeStatus::Peer& peer);
Figures figures_of(const NodeStatus::Lane& lane);
Figures figures_of(const NodeStatus::Worker& worker);
Figures figures_of(const NodeStatus::Handler& handler);
Figures figures_of(const NodeStatus::Gpu& gpu);

void add_lane(Counters& sum, const LaneCounters& lane);

}  // namespace railyard
