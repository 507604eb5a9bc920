#pragma once

#include <string>
#include <vector>

#include "perf/client.hpp"
#include "perf/report.hpp"

namespace railyard::perf {

/// The pairs of rails that could reach each other, between this node and a peer.
Result<std::vector<RailPair>> find_pairs(Node& node, const std::string& peer);

/// Measures each of `sizes`, which name the same peer: on each of `pairs` alone, or on all rails
/// together if there are no pairs.
Status measure_series(Node& node, const std::vector<Request>& sizes,
                      const std::vector<RailPair>& pairs, Report report);

}  // namespace railyard::perf
