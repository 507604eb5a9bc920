#pragma once

// Standard output, for people.

#include <string>
#include <string_view>
#include <vector>

#include <railyard/types.hpp>

namespace railyard::apps {

using Table = std::vector<std::vector<std::string>>;

/// Flushes, since a script may be waiting for the line.
void print_line(std::string_view line = {});
/// In aligned columns. Cells may hold text from peers.
void print_table(Table rows);

inline double to_seconds(Duration time) { return std::chrono::duration<double>(time).count(); }
/// `1.25 GiB/s`.
std::string format_bandwidth(double bytes_per_s);
/// `3 d 4:05:06`.
std::string format_uptime(std::uint64_t nanoseconds);

}  // namespace railyard::apps
