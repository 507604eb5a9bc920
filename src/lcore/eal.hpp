#pragma once

#include <span>
#include <string>
#include <string_view>

#include <railyard/result.hpp>

#include "lcore/cpu_set.hpp"

namespace railyard {

inline constexpr std::string_view shared_file_prefix = "railyard";

/// Initialises EAL, unless this process already has; nothing ever cleans it up. With no arguments
/// it needs neither root nor huge pages. `file_prefix` is used unless the arguments give one.
/// With no arguments, only a prefix other than the shared one gets a telemetry socket.
Status start_eal(std::span<const std::string> arguments = {},
                 std::string_view file_prefix = shared_file_prefix);
/// The first errors that EAL logged while `start_eal` ran. It starts even if a device fails to.
std::string eal_complaints();

/// Where the library's own threads may run: the process's CPUs, less the lcores of an application
/// that started EAL itself, if that leaves any.
CpuSet library_cpus();
/// Whether the caller is one of EAL's own threads, which EAL has pinned.
bool on_eal_lcore();

}  // namespace railyard
