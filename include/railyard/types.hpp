#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <railyard/abi.hpp>

namespace railyard {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline Bytes as_bytes(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Deadline = Clock::time_point;
inline constexpr Deadline no_deadline = Deadline::max();
inline Deadline after(Duration wait) { return Clock::now() + wait; }

/// Names a handler on the receiving worker.
using HandlerId = std::uint16_t;

inline constexpr std::size_t max_message_size = std::size_t{1} << 30U;
/// A message up to this size is always copied during the call that sends it.
inline constexpr std::size_t small_message_size = 8192;
inline constexpr std::size_t max_greeting_size = 1024;
inline constexpr std::uint16_t default_port = 7988;

}  // namespace railyard
