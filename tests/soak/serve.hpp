#pragma once

#include <railyard/railyard.hpp>

namespace railyard::soak {

/// Sets the handlers that answer, and check, the conversations of other nodes.
void serve(Node& node, const Worker& worker);

}  // namespace railyard::soak
