#include "common/output.hpp"

#include <algorithm>
#include <cstdio>

#include <fmt/core.h>

#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard::apps {

void print_line(std::string_view line) {
  // A failure stays on the stream, where `run_program` finds it.
  (void)std::fputs(fmt::format("{}\n", line).c_str(), stdout);
  (void)std::fflush(stdout);
}

void print_table(Table rows) {
  std::vector<std::size_t> widths;
  for (auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t column = 0; column < row.size(); ++column) {
      row[column] = printable(row[column]);
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      line += fmt::format("{:{}}  ", row[column], widths[column]);
    }
    print_line(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

std::string format_bandwidth(double bytes_per_s) {
  return format_size(static_cast<std::uint64_t>(bytes_per_s)) + "/s";
}

std::string format_uptime(std::uint64_t nanoseconds) {
  const std::uint64_t seconds = nanoseconds / 1'000'000'000;
  const std::uint64_t days = seconds / 86400;
  return fmt::format("{}{}:{:02}:{:02}", days != 0 ? fmt::format("{} d ", days) : "",
                     seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
}

}  // namespace railyard::apps
