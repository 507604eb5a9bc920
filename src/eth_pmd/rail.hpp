#pragma once

#include "pmd/rail.hpp"

namespace railyard::eth {

/// Starts one of EAL's ports, and opens a rail on it.
Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context);

}  // namespace railyard::eth
