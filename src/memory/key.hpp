#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include <railyard/memory.hpp>

#include "base/codec.hpp"
#include "pmd/remote_memory.hpp"

namespace railyard {

/// What a peer shows to use a key.
struct KeyName {
  std::uint64_t id = 0;
  std::array<std::uint64_t, 2> secret{};

  /// Compares without an early exit, so that timing tells nothing about a secret.
  bool operator==(const KeyName& other) const {
    return ((id ^ other.id) | (secret[0] ^ other.secret[0]) | (secret[1] ^ other.secret[1])) == 0;
  }
};

/// What a key tells of its memory, as a hint for choosing the owner's rail and the way to it.
struct DeviceHint {
  /// This is 0 for host memory, 1 for a device that is not in the owner's topology, and otherwise
  /// the GPU's index plus 2.
  std::uint16_t code = 0;

  static DeviceHint of_gpu(std::optional<unsigned> index) {
    return {static_cast<std::uint16_t>(index ? *index + 2 : 1)};
  }
  explicit operator bool() const { return code != 0; }
  [[nodiscard]] std::optional<unsigned> gpu() const {
    return code > 1 ? std::optional(code - 2U) : std::nullopt;
  }
};

/// The stored form of a `Key`. Users keep these, so version 1 must be read for ever.
struct KeyFields {
  static constexpr std::uint8_t current_version = 1;

  std::uint8_t version = current_version;
  Rights rights = Rights::none;
  std::uint16_t numa_node_plus_one = 0;  ///< a hint for choosing the owner's rail
  DeviceHint device{};
  std::array<std::uint8_t, 2> reserved{};
  std::uint64_t incarnation = 0;
  std::uint64_t size = 0;
  KeyName name{};

  [[nodiscard]] int numa_node() const { return numa_node_plus_one - 1; }
};
static_assert(sizeof(KeyFields) == Key::encoded_size);

inline KeyFields fields_of(const Key& key) { return load<KeyFields>(key.encoded().data()); }

constexpr bool allows(Rights held, Rights needed) {
  return (static_cast<unsigned>(needed) & ~static_cast<unsigned>(held)) == 0;
}

/// Whether `size` bytes at `offset` lie within `total`, without overflow.
constexpr bool within(std::uint64_t offset, std::uint64_t size, std::uint64_t total) {
  return offset <= total && size <= total - offset;
}

using pmd::lent_buffers_group;
constexpr unsigned group_of(std::uint64_t key_id) {
  return 1 + static_cast<unsigned>(key_id % (pmd::exposure_groups - 1));
}
constexpr pmd::GroupMask mask_of(unsigned group) { return pmd::GroupMask{1} << group; }

}  // namespace railyard
