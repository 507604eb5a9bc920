#pragma once

#include <memory>
#include <string>

#include <railyard/function.hpp>
#include <railyard/status.hpp>

#include "base/immovable.hpp"

namespace railyard {

/// While it lives, DPDK's telemetry answers for a node under `/railyard/`.
class TelemetryEntry : Immovable {
 public:
  /// Telemetry's threads call it, several at once, and perhaps a little after the entry has gone.
  using Snapshot = Function<Result<NodeStatus>()>;

  TelemetryEntry(std::string node_name, Snapshot snapshot);
  ~TelemetryEntry();
};

}  // namespace railyard
