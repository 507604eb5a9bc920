#pragma once

#include <string>

#include "path_cache/settings.hpp"

namespace railyard::path_cache {

/// Asks the SA for the table of each port that `device` names, as `mlx5_0` or `mlx5_0:1`, with no
/// node. Blocks for up to `timeout`. Fails if an active port gets no table, or none is active.
Result<PathCacheReport> fetch_paths(const std::string& device, const CacheSettings& settings,
                                    Duration timeout);

}  // namespace railyard::path_cache
