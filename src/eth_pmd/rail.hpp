#pragma once

#include "pmd/rail.hpp"

namespace railyard::eth {

/// The rail on one of EAL's ports, which it starts.
Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context);

}  // namespace railyard::eth
