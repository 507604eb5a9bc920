#pragma once

#include <cstddef>

#include <railyard/function.hpp>

namespace railyard {

/// Whether registering `size` bytes with that many NICs takes long enough to repay a thread each.
bool is_worth_threads(std::size_t size, std::size_t nics);

/// Calls `task` with each index below `count`, all at once, and returns when they have ended. Each
/// gets a thread, whatever the number of CPUs, since a NIC's driver mostly sleeps on its firmware.
/// A page that one of them touches first is placed as if the caller had.
void run_on_pinning_threads(std::size_t count, const Function<void(std::size_t)>& task);

}  // namespace railyard
