#pragma once

#include <string>

#include <railyard/status.hpp>

namespace railyard {

/// Writes a status in Prometheus's text format, version 0.0.4.
std::string to_prometheus(const NodeStatus& status);

}  // namespace railyard
