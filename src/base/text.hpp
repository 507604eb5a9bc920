#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace railyard {

std::string_view trim(std::string_view text);
std::string lower_case(std::string_view text);
/// Splits the text into trimmed fields, and keeps the empty ones.
std::vector<std::string_view> split(std::string_view text, char separator);
std::string join(std::span<const std::string> items, std::string_view separator = ", ");
/// Escapes invalid UTF-8, and characters that control, reorder or hide, so that foreign text is
/// safe on a terminal. Doing it twice changes nothing more.
std::string printable(std::string_view text);
/// Escapes what `printable` does and all that is not ASCII, so that each byte takes one column.
std::string printable_ascii(std::string_view text);
/// Makes the text printable, puts it in quotes, and cuts it short if it is long.
std::string quote(std::string_view text);
/// Returns "; did you mean 'X'?" if one of `known` is close to `word`, and otherwise nothing.
std::string did_you_mean(std::string_view word, std::span<const std::string_view> known);

}  // namespace railyard
