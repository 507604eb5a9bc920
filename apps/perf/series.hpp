#pragma once

#include <vector>

#include "perf/client.hpp"
#include "perf/report.hpp"

namespace railyard::perf {

/// Measures each of `sizes`, which name the same peer.
Status measure_series(Node& node, const std::vector<Request>& sizes, bool each_rail, Report report);

}  // namespace railyard::perf
