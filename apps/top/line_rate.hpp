#pragma once

#include <string_view>

namespace railyard::apps::top {

/// Of a rail, in bytes a second, as the kernel gives it under `sysfs`; 0 if it does not.
double line_rate_of(std::string_view driver, std::string_view device, std::string_view sysfs);

}  // namespace railyard::apps::top
