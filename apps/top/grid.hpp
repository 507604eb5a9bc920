#pragma once

// Tables with bars, laid out to fit a width.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace railyard::apps::top {

struct Style {
  std::size_t width = 160;
  bool colour = false;
  bool blocks = false;  ///< Unicode's, for finer bars
};

enum class Tone : std::uint8_t { plain, heading, good, poor, bad };

struct Cell {
  std::string text;
  Tone tone = Tone::plain;
  std::optional<double> bar{};  ///< from 0 to 1; it goes before the text
};

struct GridColumn {
  std::string_view heading;
  /// When room is short, columns go from the highest rank down. For those of rank 1 the bars are
  /// squeezed first, and those of rank 0 stay.
  unsigned rank = 0;
  /// For numbers, which are set to the right. It keeps the table still while they change.
  std::size_t number_width = 0;
};

/// Any text may be given: it is escaped, and cut to fit.
std::string fit_line(const Cell& cell, const Style& style);
std::vector<std::string> lay_out(const std::vector<GridColumn>& columns,
                                 std::vector<std::vector<Cell>> rows, const Style& style);

}  // namespace railyard::apps::top
