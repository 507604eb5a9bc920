#pragma once

#include <span>
#include <string>

#include <railyard/result.hpp>

#include "lcore/eal_plan.hpp"

namespace railyard {

/// Initialises EAL as `EalPlan` says, unless this process already has; nothing ever cleans it up.
/// Arguments that are refused before they reach EAL can be corrected, and tried again.
Status start_eal(std::span<const std::string> arguments = {}, const EalNeeds& needs = {});
/// False if the application started EAL itself.
bool eal_is_ours();
/// The first errors that EAL logged while `start_eal` ran. It starts even if a device fails to.
std::string eal_complaints();

/// Where the library's own threads may run: the process's CPUs, less the lcores of an application
/// that started EAL itself, if that leaves any.
CpuSet library_cpus();
/// Whether the caller is one of EAL's own threads, which EAL has pinned.
bool on_eal_lcore();

}  // namespace railyard
