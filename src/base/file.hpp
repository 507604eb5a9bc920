#pragma once

#include <string>

#include <railyard/result.hpp>

#include "base/fd.hpp"

namespace railyard {

/// Refuses one of more than `limit` bytes without reading the rest.
Result<std::string> read_small_file(const std::string& path, std::size_t limit);

}  // namespace railyard
