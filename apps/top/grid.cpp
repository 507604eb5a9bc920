#include "top/grid.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/core.h>

#include "base/text.hpp"

namespace railyard::apps::top {
namespace {

constexpr std::size_t gap = 2;
constexpr std::size_t shortest_bar = 8;
constexpr std::size_t squeezed_bar = 4;
constexpr std::size_t longest_bar = 30;
constexpr std::size_t around_bar = 3;     // brackets, and a space
constexpr std::size_t longest_text = 48;  // a node's name, or a NID with an IPv6 address

/// A line that takes text until it is full.
class Line {
 public:
  explicit Line(const Style& style) : style_(style), room_(style.width) {}

  /// `text` is ASCII.
  void add(std::string_view text, Tone tone = Tone::plain) {
    text = text.substr(0, room_);
    paint(text, text.size(), tone);
  }

  void add_bar(double share, std::size_t length, Tone tone) {
    constexpr std::array eighths = {" ", "▏", "▎", "▍", "▌", "▋", "▊", "▉", "█"};
    add("[");
    length = std::min(length, room_);
    // Rounded up, so that any traffic shows.
    auto left = static_cast<std::size_t>(
        std::ceil(std::clamp(share, 0.0, 1.0) * static_cast<double>(length * 8)));
    std::string bar;
    for (std::size_t place = 0; place < length; ++place) {
      const std::size_t filled = std::min<std::size_t>(left, 8);
      const char* const coarse = filled != 0 ? "#" : " ";
      bar += style_.blocks ? eighths.at(filled) : coarse;
      left -= filled;
    }
    paint(bar, length, tone);
    add("] ");
  }

  [[nodiscard]] std::string text() const {
    return text_.substr(0, text_.find_last_not_of(' ') + 1);
  }

 private:
  void paint(std::string_view text, std::size_t columns, Tone tone) {
    constexpr std::array codes = {0, 1, 32, 33, 31};  // in the order of Tone
    text_ += style_.colour && tone != Tone::plain
                 ? fmt::format("\x1b[{}m{}\x1b[m", codes.at(static_cast<std::size_t>(tone)), text)
                 : text;
    room_ -= columns;
  }

  Style style_;
  std::size_t room_;
  std::string text_;
};

struct Slot {
  GridColumn column;
  std::size_t index = 0;
  std::size_t text_width = 0;
  bool has_bar = false;
};

std::size_t width_of(const std::vector<Slot>& slots, std::size_t bar) {
  std::size_t width = 0;
  for (const Slot& slot : slots) {
    width += gap + slot.text_width + (slot.has_bar ? bar + around_bar : 0);
  }
  return width - gap;
}

/// Drops columns until the rest fit, and returns the length that bars can then have.
std::size_t make_room(std::vector<Slot>& slots, std::size_t width) {
  while (width_of(slots, shortest_bar) > width) {
    const auto least =
        std::ranges::max_element(slots, {}, [](const Slot& slot) { return slot.column.rank; });
    const unsigned rank = least->column.rank;
    if (rank == 0 || (rank == 1 && width_of(slots, squeezed_bar) <= width)) {
      break;
    }
    slots.erase(least);
  }
  std::size_t bar = longest_bar;
  while (bar > squeezed_bar && width_of(slots, bar) > width) {
    --bar;
  }
  return bar;
}

}  // namespace

std::string fit_line(const Cell& cell, const Style& style) {
  Line line(style);
  line.add(printable_ascii(cell.text), cell.tone);
  return line.text();
}

std::vector<std::string> lay_out(const std::vector<GridColumn>& columns,
                                 std::vector<std::vector<Cell>> rows, const Style& style) {
  std::vector<Slot> slots;
  for (const GridColumn& column : columns) {
    Slot slot{column, slots.size(), column.number_width};
    for (auto& row : rows) {
      Cell& cell = row.at(slot.index);
      cell.text = printable_ascii(cell.text).substr(0, longest_text);
      slot.text_width = std::max(slot.text_width, cell.text.size());
      slot.has_bar = cell.bar.has_value();
    }
    slot.text_width = std::max(slot.text_width, slot.has_bar ? 0 : column.heading.size());
    slots.push_back(slot);
  }
  const std::size_t bar = make_room(slots, style.width);

  const auto pad = [](std::string_view text, std::size_t width, bool right) {
    return right ? fmt::format("{:>{}}", text, width) : fmt::format("{:{}}", text, width);
  };
  std::string headings;
  for (const Slot& slot : slots) {
    headings += pad(slot.column.heading, width_of({slot}, bar),
                    slot.column.number_width != 0 && !slot.has_bar) +
                std::string(gap, ' ');
  }
  std::vector lines{fit_line({std::string(trim(headings)), Tone::heading}, style)};
  for (const auto& row : rows) {
    Line line(style);
    for (const Slot& slot : slots) {
      const Cell& cell = row[slot.index];
      if (cell.bar) {
        line.add_bar(*cell.bar, bar, cell.tone);
      }
      line.add(pad(cell.text, slot.text_width, slot.column.number_width != 0),
               cell.bar ? Tone::plain : cell.tone);
      line.add(std::string(gap, ' '));
    }
    lines.push_back(line.text());
  }
  return lines;
}

}  // namespace railyard::apps::top
