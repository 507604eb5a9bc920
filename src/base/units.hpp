#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <railyard/result.hpp>

namespace railyard {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::size_t gib = 1024 * mib;

/// `unit` must be a power of two.
constexpr std::size_t round_up(std::size_t size, std::size_t unit) {
  return (size + unit - 1) & ~(unit - 1);
}

/// Decimal, or hexadecimal after `0x`.
Result<std::uint64_t> parse_number(std::string_view text, std::uint64_t least, std::uint64_t most);
/// `512`, `4K`, `4KiB`, `1.5M`, `2g`: always powers of 1024.
Result<std::uint64_t> parse_size(std::string_view text);
/// `250us`, `10ms`, `1.5s`, `5m`, `1h`. Only 0 needs no unit.
Result<Duration> parse_duration(std::string_view text);
Result<bool> parse_switch(std::string_view text);

std::string format_size(std::uint64_t bytes);
std::string format_duration(Duration duration);

}  // namespace railyard
