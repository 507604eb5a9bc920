#pragma once

#include <span>
#include <string>
#include <string_view>

#include <railyard/result.hpp>

namespace railyard {

/// Initialises EAL, unless this process already has; nothing ever cleans it up. With no arguments
/// it needs neither root nor huge pages. `file_prefix` is used unless the arguments give one.
Status start_eal(std::span<const std::string> arguments = {},
                 std::string_view file_prefix = "railyard");

}  // namespace railyard
