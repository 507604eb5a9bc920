#pragma once

// The shared-memory driver, for peers on the same host. docs/shm.md explains it.

#include <memory>
#include <vector>

#include "pmd/rail.hpp"

namespace railyard::shm {

/// Opens the one rail, `0@shm`. The setting `attach=off` turns cross-memory attach off.
Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context);

}  // namespace railyard::shm
