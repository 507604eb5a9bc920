#pragma once

#include <string>
#include <thread>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

#include "base/signals.hpp"
#include "lcore/cpu_set.hpp"

namespace railyard {

/// A named thread on `cpus`, with signals blocked.
Result<std::jthread> start_thread(std::string name, const CpuSet& cpus, Function<void()> body);

}  // namespace railyard
