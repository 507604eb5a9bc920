#pragma once

#include "connect/rail_set.hpp"

namespace railyard {

/// The ports that a node has bound, which its settings may have left to the kernel.
struct BoundPorts {
  std::uint16_t discovery = 0;
  std::uint16_t metrics = 0;
};

/// The settings that would start a node like this one, as it is now.
Config running_config(const Settings& settings, BoundPorts ports, RailSet& rails,
                      const path_cache::CacheSettings& paths);

}  // namespace railyard
