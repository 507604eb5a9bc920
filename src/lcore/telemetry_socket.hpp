#pragma once

// What EAL leaves undone about the socket on which it serves telemetry.

#include <string_view>

#include <railyard/result.hpp>

namespace railyard {

/// Makes the folder that EAL will put it in. Ask first: without one, EAL fails as a whole.
Status prepare_telemetry_socket(std::string_view file_prefix);
/// Once EAL has started: keeps its listening sockets from the programs that this one runs.
void close_telemetry_socket_on_exec();

}  // namespace railyard
