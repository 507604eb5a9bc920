#pragma once

// What EAL leaves undone about the socket on which it serves telemetry.

#include <string_view>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

namespace railyard {

/// Makes the folder that EAL will put it in. Ask first: without one, EAL fails as a whole.
Status prepare_telemetry_socket(std::string_view file_prefix);
/// Runs `start_eal`. Children of this process can then neither hold nor remove its sockets.
void guard_telemetry_sockets(const Function<void()>& start_eal);

}  // namespace railyard
