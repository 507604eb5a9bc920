#include "base/text.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include <fmt/core.h>

namespace railyard {
namespace {

constexpr std::size_t longest_quotation = 120;

/// Whether a character has no shape of its own, and so can reorder, break or hide the text around
/// it.
bool is_invisible(char32_t character) {
  constexpr auto ranges = std::to_array<std::pair<char32_t, char32_t>>({
      {0xad, 0xad},        // soft hyphen
      {0x61c, 0x61c},      // Arabic letter mark
      {0x180e, 0x180e},    // Mongolian vowel separator
      {0x200b, 0x200f},    // zero widths, and marks of direction
      {0x2028, 0x202e},    // line and paragraph separators, embeddings and overrides
      {0x2060, 0x206f},    // invisible operators, and isolates
      {0xfeff, 0xfeff},    // byte-order mark
      {0xfff9, 0xfffb},    // annotations
      {0xe0000, 0xe007f},  // tags
  });
  return std::ranges::any_of(ranges, [character](const auto& range) {
    return character >= range.first && character <= range.second;
  });
}

/// The length of the printable UTF-8 character at the front of `text`, or 0.
std::size_t printable_length(std::string_view text) {
  const auto byte = [&](std::size_t index) -> unsigned {
    return index < text.size() ? static_cast<unsigned char>(text[index]) : 0U;
  };
  const unsigned lead = byte(0);
  if (lead < 0x80) {
    return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  }
  const bool c1_control = lead == 0xc2 && byte(1) < 0xa0;
  const bool overlong = (lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xf0 && byte(1) < 0x90);
  const bool unassignable = (lead == 0xed && byte(1) > 0x9f) || (lead == 0xf4 && byte(1) > 0x8f);
  if (lead < 0xc2 || lead > 0xf4 || c1_control || overlong || unassignable) {
    return 0;
  }
  const std::size_t length = 2U + (lead >= 0xe0 ? 1U : 0U) + (lead >= 0xf0 ? 1U : 0U);
  char32_t character = lead & (0x7fU >> length);
  for (std::size_t index = 1; index < length; ++index) {
    if ((byte(index) & 0xc0U) != 0x80) {
      return 0;
    }
    character = character << 6U | (byte(index) & 0x3fU);
  }
  return is_invisible(character) ? 0 : length;
}

/// Characters of more than `longest` bytes are escaped too.
std::string escape_unprintable(std::string_view text, std::size_t longest) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = printable_length(text.substr(0, longest));
    if (length == 0) {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
    }
    result += text.substr(0, length);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t column = 1; column < row.size(); ++column) {
      const std::size_t replaced = diagonal + (letter == to[column - 1] ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  return first == std::string_view::npos
             ? std::string_view{}
             : text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return result;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> fields;
  for (std::size_t end = text.find(separator); end != std::string_view::npos;
       end = text.find(separator)) {
    fields.push_back(trim(text.substr(0, end)));
    text.remove_prefix(end + 1);
  }
  fields.push_back(trim(text));
  return fields;
}

std::string join(std::span<const std::string> items, std::string_view separator) {
  std::string result;
  for (const std::string& item : items) {
    result.append(&item == items.data() ? "" : separator).append(item);
  }
  return result;
}

std::string printable(std::string_view text) { return escape_unprintable(text, 4); }

std::string printable_ascii(std::string_view text) { return escape_unprintable(text, 1); }

std::string quote(std::string_view text) {
  return fmt::format("'{}{}'", printable(text.substr(0, longest_quotation)),
                     text.size() > longest_quotation ? "..." : "");
}

std::string did_you_mean(std::string_view word, std::span<const std::string_view> known) {
  word = word.substr(0, longest_quotation);
  std::string_view best;
  std::size_t least = std::max<std::size_t>(word.size() / 3, 2) + 1;
  for (const std::string_view candidate : known) {
    if (const std::size_t distance = edit_distance(word, candidate); distance < least) {
      least = distance;
      best = candidate;
    }
  }
  return best.empty() ? "" : fmt::format("; did you mean '{}'?", best);
}

}  // namespace railyard
