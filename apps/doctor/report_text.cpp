#include <algorithm>
#include <array>
#include <set>

#include <fmt/core.h>

#include "base/text.hpp"
#include "doctor/report.hpp"

namespace railyard::doctor {
namespace {

using Lines = std::vector<std::string>;

constexpr std::size_t line_width = 80;
constexpr std::size_t label_width = 6;
constexpr std::size_t check_width = 16;
constexpr std::size_t cell_width = 7;
constexpr std::size_t gap = 2;

struct CellStyle {
  std::string_view word;
  std::string_view colour;  ///< an ECMA-48 rendition
  std::string_view meaning{};
};

constexpr auto verdict_styles =
    std::to_array<CellStyle>({{"-", "2"}, {"ok", "32"}, {"warn", "1;33"}, {"FAIL", "1;31"}});
constexpr auto state_styles = std::to_array<CellStyle>({
    {"", "32", "Times are round trips."},
    {".", "2", "different nets."},
    {"n/a", "2", "one net, but no way between them."},
    {"down", "1;31", "a rail is down."},
    {"FAIL", "1;31", "no connection."},
    {"MTU?", "1;31", "only small packets pass."},
    {"skip", "2", "not tried."},
});

/// What stands between backticks is one word, so that a command can be copied whole.
Lines words_of(const std::string& text) {
  Lines words(1);
  bool in_command = false;
  for (const char letter : text) {
    in_command = in_command != (letter == '`');
    if (letter == ' ' && !in_command) {
      words.emplace_back();
    } else {
      words.back() += letter;
    }
  }
  return words;
}

class Page {
 public:
  explicit Page(bool colour) : colour_(colour) {}

  void add(const Finding& finding) {
    const CellStyle& style = verdict_styles.at(static_cast<std::size_t>(finding.verdict));
    const std::string subjects = finding.subjects.empty() ? "" : some_of(finding.subjects) + ": ";
    flow(paint(fmt::format("{:{}}", style.word, label_width), style) +
             fmt::format("{:{}}", finding.check, check_width),
         label_width + check_width, words_of(printable(subjects + finding.summary)));
    if (!finding.fix.empty()) {
      const std::string lead = fmt::format("{:{}}fix: ", "", label_width);
      flow(lead, lead.size(), words_of(printable(finding.fix)));
    }
  }

  void add(const Matrix& matrix) {
    std::size_t first_width = 0;
    for (const RailEnd& rail : matrix.local_rails) {
      first_width = std::max(first_width, rail.nid.size());
    }
    Lines headings;
    std::size_t width = first_width;
    for (const RailEnd& rail : matrix.peer_rails) {
      width += gap + std::max(cell_width, headings.emplace_back(printable(rail.nid)).size());
    }
    const Lines columns = width > line_width ? number(headings) : Lines();
    const std::size_t room = line_width - std::min(first_width, line_width);
    const std::size_t per_block =
        columns.empty() ? headings.size() : std::max<std::size_t>(room / (gap + cell_width), 1);
    for (std::size_t first = 0; first < headings.size(); first += per_block) {
      add_block(matrix, first_width, first,
                std::span(headings).subspan(first, std::min(per_block, headings.size() - first)));
    }
    lines_.emplace_back();
    flow("", 0, legend_of(matrix));
    if (!columns.empty()) {
      flow("", 0, columns);
    }
  }

  Lines take() { return std::move(lines_); }

 private:
  [[nodiscard]] std::string paint(const std::string& text, const CellStyle& style) const {
    return colour_ ? fmt::format("\x1b[{}m{}\x1b[0m", style.colour, text) : text;
  }

  /// `lead` takes `indent` columns, as does the margin of further lines.
  void flow(std::string lead, std::size_t indent, const Lines& words) {
    lines_.push_back(std::move(lead));
    for (std::size_t column = indent; const std::string& word : words) {
      if (column != indent && column + 1 + word.size() > line_width) {
        lines_.emplace_back(indent, ' ');
        column = indent;
      }
      const std::string piece = column == indent ? word : ' ' + word;
      lines_.back() += piece;
      column += piece.size();
    }
  }

  /// Replaces each heading with a number, and returns what the numbers stand for.
  static Lines number(Lines& headings) {
    Lines key;
    for (std::string& heading : headings) {
      const std::string tag = fmt::format("#{}", key.size() + 1);
      key.push_back(fmt::format("{:>3} {}", tag, std::exchange(heading, tag)));
    }

    return key;
  }

  static Lines legend_of(const Matrix& matrix) {
    std::set<PairState> states;
    for (const PairResult& pair : matrix.pairs) {
      states.insert(pair.state);
    }
    Lines legend = {"Rows are this node's rails, and columns the peer's."};
    for (const PairState state : states) {
      const CellStyle& style = state_styles.at(static_cast<std::size_t>(state));
      legend.push_back(style.word.empty() ? std::string(style.meaning)
                                          : fmt::format("'{}': {}", style.word, style.meaning));
    }
    return legend;
  }

  static std::string short_time(Duration time) {
    const double microseconds = std::chrono::duration<double, std::micro>(time).count();
    const bool is_long = microseconds >= 999.5;
    const double value = is_long ? microseconds / 1000 : microseconds;
    return fmt::format("{:.{}f} {}", value, value < 9.95 ? 1 : 0, is_long ? "ms" : "us");
  }

  void add_block(const Matrix& matrix, std::size_t first_width, std::size_t first,
                 std::span<const std::string> headings) {
    const auto cell = [&](std::string_view text, std::size_t column) {
      return fmt::format("{:>{}}", text, gap + std::max(cell_width, headings[column].size()));
    };
    lines_.emplace_back();
    lines_.emplace_back(first_width, ' ');
    for (std::size_t column = 0; column < headings.size(); ++column) {
      lines_.back() += cell(headings[column], column);
    }
    for (std::size_t row = 0; row < matrix.local_rails.size(); ++row) {
      lines_.push_back(fmt::format("{:{}}", matrix.local_rails[row].nid, first_width));
      for (std::size_t column = 0; column < headings.size(); ++column) {
        const PairResult& pair = matrix.pairs.at(row * matrix.peer_rails.size() + first + column);
        const CellStyle& style = state_styles.at(static_cast<std::size_t>(pair.state));
        lines_.back() += paint(
            cell(pair.state == PairState::ok ? short_time(pair.round_trip) : style.word, column),
            style);
      }
    }
  }

  bool colour_;
  Lines lines_;
};

}  // namespace

Lines to_lines(const Report& report, bool colour) {
  Page page(colour);
  for (const Finding& finding : report.findings) {
    page.add(finding);
  }
  if (report.matrix && !report.matrix->pairs.empty()) {
    page.add(*report.matrix);
  }
  return page.take();
}

}  // namespace railyard::doctor
