#pragma once

// What memory and messages may hold.

#include <cstdint>
#include <vector>

#include <railyard/types.hpp>

namespace railyard::soak {

inline constexpr std::size_t largest_transfer = std::size_t{1} << 20U;

/// Fills memory that the library has handed back. It is never sent.
inline constexpr std::byte poison{0xee};
void spoil(MutableBytes bytes);
bool is_spoiled(Bytes bytes);

/// The bytes that the write or message `serial` has from `offset` on. They hold neither poison nor
/// zeros, and stay valid and unchanged.
Bytes noise(std::uint32_t serial, std::size_t offset, std::size_t size);
void write_noise(MutableBytes into, std::uint32_t serial, std::size_t offset = 0);

/// Which writes each part of a region may show.
class MemoryModel {
 public:
  /// Offsets and sizes are multiples of this.
  static constexpr std::size_t cell_size = 1024;

  /// It begins as `noise(0, 0, largest_transfer)`.
  MemoryModel() : cells_(largest_transfer / cell_size) {}

  /// The range shows this write, and no earlier one ever again.
  void write(std::uint32_t serial, std::size_t offset, std::size_t size);
  /// Any of the range's bytes may show this write, or zeros where a late one was wiped.
  void maybe_write(std::uint32_t serial, std::size_t offset, std::size_t size);
  /// Ends the run unless the region can hold `bytes` at `offset`.
  void check(Bytes bytes, std::size_t offset, std::string_view what) const;

 private:
  struct Cell {
    std::uint32_t certain = 0;
    std::vector<std::uint32_t> possible{};
  };

  std::vector<Cell> cells_;
};

}  // namespace railyard::soak
