#pragma once

#include <cstdint>
#include <vector>

#include "perf/client.hpp"

namespace railyard::perf {

/// A row that misses one of these fails the series.
struct Thresholds {
  std::uint64_t min_bandwidth = 0;
  Duration max_p99 = Duration::max();
};

/// All the rows of one command line.
struct Series {
  std::vector<Request> requests;  ///< one for each size, all to the same peer
  Thresholds thresholds;
  bool each_rail = false;
  bool json = false;
};

/// Prints each row as soon as it is measured. The error lists all that was wrong with them.
Status measure_series(Node& node, const Series& series);

}  // namespace railyard::perf
