#include "base/units.hpp"

#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <span>

#include "base/errors.hpp"
#include "base/text.hpp"

namespace railyard {
namespace {

struct Unit {
  std::string_view name;
  std::uint64_t factor;
};

constexpr auto size_units =
    std::to_array<Unit>({{"B", 1}, {"KiB", kib}, {"MiB", mib}, {"GiB", gib}, {"TiB", gib* kib}});
constexpr auto time_units = std::to_array<Unit>({{"ns", 1},
                                                 {"us", 1'000},
                                                 {"ms", 1'000'000},
                                                 {"s", 1'000'000'000},
                                                 {"m", 60'000'000'000},
                                                 {"h", 3'600'000'000'000}});
constexpr auto fractions = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"mil", "ms"}, {"mic", "us"}, {"\u00b5", "us"}, {"nan", "ns"}});
// Leaves room to add a duration to a time, or to round a size up, without overflow.
constexpr double largest_quantity = 0x1p60;

struct Quantity {
  double number;
  std::string unit;
};

std::optional<Quantity> read_quantity(std::string_view text) {
  text = trim(text);
  double number = 0;
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, std::chars_format::fixed);
  if (error != std::errc{} || !std::isfinite(number) || std::signbit(number)) {
    return std::nullopt;
  }
  return Quantity{number, lower_case(trim({end, text.data() + text.size()}))};
}

/// Suggests the unit that a misspelt or spelt-out one begins like, as in `10 seconds`.
std::string nearest_quantity(const std::optional<Quantity>& quantity, std::span<const Unit> units) {
  if (!quantity || quantity->unit.empty()) {
    return {};
  }
  std::string_view word = quantity->unit;
  for (const auto& [spelt_out, letters] : fractions) {
    word = word.starts_with(spelt_out) ? letters : word;
  }
  const Unit* best = nullptr;
  for (const Unit& unit : units) {
    const std::string name = lower_case(unit.name);
    if (word == name && quantity->unit == name) {
      return {};  // It is the number that is wrong.
    }
    if (word.starts_with(name.substr(0, name.ends_with("ib") ? 1 : 2)) &&
        (best == nullptr || name.size() > best->name.size())) {
      best = &unit;
    }
  }
  return best == nullptr ? "" : fmt::format("; did you mean '{}{}'?", quantity->number, best->name);
}

std::string format_quantity(std::uint64_t value, std::span<const Unit> units) {
  const Unit* best = units.data();
  for (const Unit& unit : units) {
    best = value >= unit.factor ? &unit : best;
  }
  return fmt::format("{:.4g} {}", static_cast<double>(value) / static_cast<double>(best->factor),
                     best->name);
}

}  // namespace

Result<std::uint64_t> parse_number(std::string_view text, std::uint64_t least, std::uint64_t most) {
  std::string_view digits = trim(text);
  const bool hexadecimal = digits.starts_with("0x") || digits.starts_with("0X");
  digits.remove_prefix(hexadecimal ? 2 : 0);
  std::uint64_t value = 0;
  const auto [end, error] =
      std::from_chars(digits.data(), digits.data() + digits.size(), value, hexadecimal ? 16 : 10);
  if (error != std::errc{} || end != digits.data() + digits.size() || value < least ||
      value > most) {
    return fail(Errc::bad_config, "{} is not a whole number from {} to {}", quote(text), least,
                most);
  }
  return value;
}

Result<std::uint64_t> parse_size(std::string_view text) {
  if (const auto quantity = read_quantity(text)) {
    for (const Unit& unit : size_units) {
      const std::string name = lower_case(unit.name);
      const std::string letter = name.substr(0, 1);
      const bool bare = unit.factor == 1 && quantity->unit.empty();
      const double bytes = quantity->number * static_cast<double>(unit.factor);
      if ((bare || quantity->unit == name || quantity->unit == letter ||
           (unit.factor > 1 && quantity->unit == letter + "b")) &&
          bytes <= largest_quantity && (unit.factor > 1 || bytes == std::floor(bytes))) {
        return static_cast<std::uint64_t>(bytes);
      }
    }
  }
  return fail(Errc::bad_config, "{} is not a size; write it like 512, 4K, 64MiB or 1G{}",
              quote(text), nearest_quantity(read_quantity(text), size_units));
}

Result<Duration> parse_duration(std::string_view text) {
  if (const auto quantity = read_quantity(text)) {
    for (const Unit& unit : time_units) {
      const double nanoseconds = quantity->number * static_cast<double>(unit.factor);
      const bool bare_zero = quantity->unit.empty() && quantity->number == 0;
      if ((bare_zero || quantity->unit == unit.name) && nanoseconds <= largest_quantity) {
        return Duration(std::llround(nanoseconds));
      }
    }
  }
  return fail(Errc::bad_config,
              "{} is not a duration; give it a unit, like 250us, 10ms, 2s or 5m{}", quote(text),
              nearest_quantity(read_quantity(text), time_units));
}

Result<bool> parse_switch(std::string_view text) {
  const std::string word = lower_case(trim(text));
  if (word == "true" || word == "on" || word == "yes" || word == "1") {
    return true;
  }
  if (word == "false" || word == "off" || word == "no" || word == "0") {
    return false;
  }
  constexpr auto spellings = std::to_array<std::string_view>({"true", "false"});
  return fail(Errc::bad_config, "{} is neither true nor false{}", quote(text),
              did_you_mean(word, spellings));
}

std::string format_size(std::uint64_t bytes) { return format_quantity(bytes, size_units); }

std::string format_duration(Duration duration) {
  const auto nanoseconds = static_cast<std::uint64_t>(std::max(duration, Duration{}).count());
  return format_quantity(nanoseconds, std::span(time_units).first(4));
}

}  // namespace railyard
