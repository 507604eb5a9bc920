#pragma once

#include <array>
#include <span>
#include <string>

#include <railyard/worker.hpp>

#include "perf/protocol.hpp"
#include "perf/report.hpp"

namespace railyard::perf {

enum class Pattern : std::uint8_t { all_to_all, many_to_one };
inline constexpr auto pattern_names =
    std::to_array<std::string_view>({"all-to-all", "many-to-one"});

/// Has the hosts measure each other, with each of `sizes`. An empty address stands for a rank that
/// did not join. `worker` must be the calling thread's.
Status measure_pattern(const Worker& worker, Pattern pattern, std::span<const std::string> hosts,
                       std::span<const Request> sizes, Report report);

}  // namespace railyard::perf
