#pragma once

// The memory that the two ends of a lane share.

#include <array>
#include <atomic>
#include <cstdint>

#include "base/mapping.hpp"
#include "pmd/remote_memory.hpp"
#include "rings/shared_ring.hpp"

namespace railyard::shm {

enum class Role : std::uint8_t { connector, acceptor };

constexpr Role opposite(Role role) {
  return role == Role::connector ? Role::acceptor : Role::connector;
}

/// How far an end has got with reading a buffer that the other has lent it.
enum class Reading : std::uint64_t {  // NOLINT(performance-enum-size): the layout is the protocol's
  none,
  under_way,
  awaited,   ///< the owner has withdrawn the buffer, and leaves it unchanged meanwhile
  disowned,  ///< the owner has stopped waiting, so what was read must be wiped
};

/// What one end publishes.
struct Side {
  /// An exposure stands for as long as its group's word keeps the value that it had then.
  std::array<std::atomic<std::uint64_t>, pmd::exposure_groups> generations;
  /// Nonzero while this end can read the other's ordinary memory.
  std::atomic<std::uint64_t> attaches;
  /// This end sets `under_way` before it reads a lent buffer, and `none` afterwards. The buffer's
  /// owner sets the other states in between.
  alignas(cache_line) std::atomic<Reading> reading;
  /// The frames that this end sends.
  SharedRing ring;
};

inline constexpr std::size_t segment_size = 2 * sizeof(Side);
static_assert(sizeof(Side) == 640 + sizeof(SharedRing), "a new layout needs a new version");

inline Side& side_of(const Mapping& segment, Role role) {
  return reinterpret_cast<Side*>(segment.bytes().data())[static_cast<std::size_t>(role)];
}

}  // namespace railyard::shm
