#pragma once

#include <string>
#include <thread>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

#include "lcore/cpu_set.hpp"

namespace railyard {

/// A named thread on `cpus`. It blocks asynchronous signals, which so go to the application's own
/// threads.
Result<std::jthread> start_thread(std::string name, const CpuSet& cpus, Function<void()> body);

}  // namespace railyard
