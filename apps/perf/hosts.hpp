#pragma once

#include <string>
#include <vector>

#include <railyard/result.hpp>

namespace railyard::perf {

/// The default of `max-peers`.
inline constexpr std::size_t most_hosts = 16384;

/// The addresses in a file for `--hosts`, in order and each once.
Result<std::vector<std::string>> read_hosts(const std::string& path);

}  // namespace railyard::perf
