#pragma once

// What travels on a lane's connection: the handshake, then records. docs/protocol.md
// describes the format.

#include <array>
#include <cstdint>

#include "base/units.hpp"

namespace railyard::tcp {

/// The first bytes of a lane's connection, which tell it from a discovery connection.
inline constexpr std::array<char, 4> lane_magic = {'R', 'Y', 'L', 'N'};

/// A record is a prefix, a frame and a tail, each padded with zeros to `alignment`.
struct Prefix {
  std::uint32_t frame_size;
  std::uint32_t tail_size;
};
static_assert(sizeof(Prefix) == 8);

// NOLINTNEXTLINE(performance-enum-size): it fills the header
enum class SealedKind : std::uint16_t { text = 1, padding = 2, padding_request = 3 };

/// An encrypted lane cuts its stream of records into *sealed records*: this header, `size` bytes of
/// ciphertext, and a tag that covers both.
struct SealedHeader {
  std::uint16_t size;
  SealedKind kind;
};
static_assert(sizeof(SealedHeader) == 4);

inline constexpr std::size_t alignment = 8;
inline constexpr std::size_t max_frame_size = 64 * kib + 64;
/// Linux moves a sixth more on loopback in sends of this size than in sends of a quarter of it.
inline constexpr std::size_t max_tail_size = mib;

/// The part of a record that comes before its tail.
constexpr std::size_t head_size(std::size_t frame_size) {
  return sizeof(Prefix) + round_up(frame_size, alignment);
}

constexpr std::size_t padding_after(std::size_t size) { return round_up(size, alignment) - size; }

}  // namespace railyard::tcp
