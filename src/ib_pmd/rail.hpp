#pragma once

// The driver for InfiniBand and RoCE. docs/infiniband.md describes it.

#include "pmd/rail.hpp"

namespace railyard::ib {

/// Opens one rail for each port, active or not. A device is named as `mlx5_0`, `mlx5_0:1` or by its
/// network interface.
Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context);

}  // namespace railyard::ib
