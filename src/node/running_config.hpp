#pragma once

#include "node/rail_set.hpp"

namespace railyard {

/// The settings that would start a node like this one, as it is now.
Config running_config(const Settings& settings, std::uint16_t port, RailSet& rails,
                      const ib::sa::CacheSettings& paths);

}  // namespace railyard
