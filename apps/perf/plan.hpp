#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string_view>

#include <railyard/result.hpp>

#include "base/cpu.hpp"
#include "base/units.hpp"

namespace railyard::perf {

// The values travel on the wire: new ones go at the end.
enum class Test : std::uint8_t { lat, rate, bw, pages };
enum class Op : std::uint8_t { send, call, put, get };
enum class MemoryKind : std::uint8_t { heap, lib, cuda };

inline constexpr auto test_names = std::to_array<std::string_view>({"lat", "rate", "bw", "pages"});
inline constexpr auto op_names = std::to_array<std::string_view>({"send", "call", "put", "get"});

inline constexpr std::uint32_t max_pages = 65536;
inline constexpr std::uint32_t max_depth = 4096;
inline constexpr std::uint32_t max_burst = 1024;

/// Where one side's buffers lie.
struct Location {
  MemoryKind kind = MemoryKind::heap;
  std::uint32_t gpu = 0;  ///< for `cuda`
};

/// The traffic of one measurement, which both sides know.
struct Plan {
  Test test = Test::lat;
  Op op = Op::send;
  bool verify = false;
  bool bidirectional = false;
  std::uint64_t size = 0;  ///< of a page
  std::uint32_t pages = 1;
  std::uint32_t depth = 1;
  std::uint32_t burst = 1;

  /// Whether the fields are in range and agree. The rest may be used only if they do.
  Status check() const;
  /// With the depth and the burst lowered to what this size allows.
  [[nodiscard]] Plan fitted() const;

  /// Of one operation.
  [[nodiscard]] std::size_t bytes() const { return size * pages; }
  [[nodiscard]] bool one_sided() const { return op == Op::put || op == Op::get; }
  [[nodiscard]] bool ping_pong() const { return test == Test::lat && op == Op::send; }
  /// Messages that are copied during the call, and whose completions nobody waits for.
  [[nodiscard]] bool plain_sends() const {
    return op == Op::send && test != Test::pages && size <= small_message_size;
  }
  /// Small puts that have no callback, since the flush at the end of the run covers them.
  [[nodiscard]] bool plain_puts() const {
    return op == Op::put && test == Test::rate && size <= small_message_size && !verify;
  }

  // A buffer is a row of slots, each for the bytes of one operation. Operations in flight share
  // one slot, unless their contents are checked.
  [[nodiscard]] std::uint32_t slots() const {
    const std::uint32_t in_flight = plain_sends() ? burst : depth;
    return verify ? in_flight : 1;
  }
  [[nodiscard]] std::size_t slot_size() const { return round_up(bytes(), cache_line); }
  [[nodiscard]] std::size_t buffer_size() const { return slots() * slot_size(); }

  // Where a page lies in the initiator's buffer and in the target's. The two orders differ, and in
  // neither does a page follow the one before it, so that ranges cannot be merged.
  [[nodiscard]] std::size_t local_offset(std::size_t slot, std::size_t page) const {
    return slot * slot_size() + (pages - 1 - page) * size;
  }
  [[nodiscard]] std::size_t remote_offset(std::size_t slot, std::size_t page) const {
    return slot * slot_size() + (page / 2 + (page % 2 == 0 ? pages / 2 : 0)) * size;
  }
  /// One of those two.
  using Layout = std::size_t (Plan::*)(std::size_t, std::size_t) const;
};

/// A run stops issuing at whichever comes first.
struct Limit {
  std::uint64_t messages = std::numeric_limits<std::uint64_t>::max();
  Duration time = Duration::max();
};

/// What one direction of a run did.
struct RunTotals {
  std::uint64_t messages = 0;
  Duration elapsed{};
  Duration longest_stall{};
};

}  // namespace railyard::perf
