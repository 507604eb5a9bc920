#pragma once

#include <atomic>
#include <optional>
#include <string>

#include <railyard/node.hpp>

#include "perf/plan.hpp"
#include "perf/row.hpp"

namespace railyard::perf {

struct Request {
  std::string peer;
  std::optional<unsigned> peer_worker;
  std::optional<RailPair> pair{};  ///< the only one that may be used
  Plan plan;
  Limit limit;
  Location memory;
  Location peer_memory;
};

/// Connects, warms up, measures and closes. `worker` must be the calling thread's; its handlers
/// are replaced. Once `interrupted` is set, the row covers what has been issued.
Result<Row> measure(Node& node, const Worker& worker, const Request& request,
                    const std::atomic<bool>& interrupted);

}  // namespace railyard::perf
