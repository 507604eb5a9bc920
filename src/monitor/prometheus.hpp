#pragma once

#include <string>

#include <railyard/status.hpp>

namespace railyard {

/// In Prometheus's text format, version 0.0.4.
std::string to_prometheus(const NodeStatus& status);

}  // namespace railyard
