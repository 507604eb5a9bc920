#include "soak/random/contents.hpp"

#include <algorithm>
#include <cstring>
#include <string>

#include "soak/protocol.hpp"
#include "soak/random/dice.hpp"

namespace railyard::soak {
namespace {

/// A prime, so that no two serials below it have the same noise.
constexpr std::size_t noise_shifts = 1'000'003;
constexpr std::size_t noise_stride = 7919;

}  // namespace

void spoil(MutableBytes bytes) {
  if (!bytes.empty()) {
    std::memset(bytes.data(), std::to_integer<int>(poison), bytes.size());
  }
}

bool is_spoiled(Bytes bytes) {
  return bytes.empty() ||
         (bytes[0] == poison && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

Bytes noise(std::uint32_t serial, std::size_t offset, std::size_t size) {
  static const std::vector<std::byte> table = [] {
    std::vector<std::byte> bytes(noise_shifts + largest_transfer);
    std::ranges::generate(bytes, [dice = Dice(0)]() mutable {
      return static_cast<std::byte>(1 + dice.below(std::to_integer<std::size_t>(poison) - 1));
    });
    return bytes;
  }();
  return Bytes(table).subspan(serial * noise_stride % noise_shifts + offset, size);
}

void write_noise(MutableBytes into, std::uint32_t serial, std::size_t offset) {
  std::copy_n(noise(serial, offset, into.size()).data(), into.size(), into.data());
}

void MemoryModel::write(std::uint32_t serial, std::size_t offset, std::size_t size) {
  std::ranges::fill(std::span(cells_).subspan(offset / cell_size, size / cell_size), Cell{serial});
}

void MemoryModel::maybe_write(std::uint32_t serial, std::size_t offset, std::size_t size) {
  for (Cell& cell : std::span(cells_).subspan(offset / cell_size, size / cell_size)) {
    cell.possible.push_back(serial);
  }
}

void MemoryModel::check(Bytes bytes, std::size_t offset, std::string_view what) const {
  for (; !bytes.empty(); bytes = bytes.subspan(cell_size), offset += cell_size) {
    const Cell& cell = cells_[offset / cell_size];
    const Bytes certain = noise(cell.certain, offset, cell_size);
    if (std::memcmp(bytes.data(), certain.data(), cell_size) == 0) {
      continue;
    }
    for (std::size_t place = 0; place < cell_size; ++place) {
      const std::byte found = bytes[place];
      const auto explains = [&](std::uint32_t serial) {
        return found == std::byte{0} || found == noise(serial, offset + place, 1)[0];
      };
      if (found != certain[place] && std::ranges::none_of(cell.possible, explains)) {
        give_up(std::string(what) + " has, at byte " + std::to_string(offset + place) + ", " +
                (found == poison ? "what was written to memory after it was handed back"
                                 : "neither the last put that succeeded nor a later one"));
      }
    }
  }
}

}  // namespace railyard::soak
