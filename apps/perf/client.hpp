#pragma once

#include <atomic>

#include <railyard/node.hpp>

#include "perf/protocol.hpp"

namespace railyard::perf {

/// For a session whose measurement is done.
inline constexpr Duration closing_time = std::chrono::seconds(1);

/// About a tenth of the run, but long enough for a new session's page faults.
Limit warm_up_for(const Limit& limit);

/// Connects, warms up, measures and closes. `worker` must be the calling thread's; its handlers
/// are replaced. Once `interrupted` is set, the row covers what has been issued.
Result<Row> measure(Node& node, const Worker& worker, const Request& request,
                    const std::atomic<bool>& interrupted);

}  // namespace railyard::perf
