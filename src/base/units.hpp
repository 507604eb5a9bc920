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

/// Reads a decimal number, or a hexadecimal one after `0x`.
Result<std::uint64_t> parse_number(std::string_view text, std::uint64_t least, std::uint64_t most);
/// Reads a size such as `512`, `4K`, `4KiB` or `1.5M`. Units are always powers of 1024.
Result<std::uint64_t> parse_size(std::string_view text);
/// Reads a duration such as `250us`, `10ms`, `1.5s`, `5m` or `1h`. Only 0 needs no unit.
Result<Duration> parse_duration(std::string_view text);
Result<bool> parse_switch(std::string_view text);

std::string format_size(std::uint64_t bytes);
std::string format_duration(Duration duration);

}  // namespace railyard
