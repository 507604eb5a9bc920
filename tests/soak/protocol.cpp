#include "soak/protocol.hpp"

#include <cstdlib>
#include <iostream>

namespace railyard::soak {
namespace {

std::uint64_t word_for(std::uint64_t number, std::size_t offset) {
  const std::uint64_t word = (number * 0x9e3779b97f4a7c15U + offset) * 0xd6e8feb86659fd93U;
  return word ^ (word >> 32U);
}

}  // namespace

void give_up(std::string_view why) {
  std::cerr << "broken: " << why << '\n';
  std::_Exit(1);
}

std::size_t size_for(std::uint64_t number) {
  const std::uint64_t draw = word_for(number, 1);
  const std::size_t least = std::size_t{8} << (draw % 17);
  return least + (draw >> 8U) % (least + 1);
}

Bytes fill(MutableBytes room, std::uint64_t number) {
  const std::size_t size = size_for(number);
  for (std::size_t offset = 0; offset < size; offset += sizeof number) {
    const std::uint64_t word = word_for(number, offset);
    std::memcpy(&room[offset], &word, std::min(sizeof word, size - offset));
  }
  return room.first(size);
}

bool holds(Bytes payload, std::uint64_t number) {
  for (std::size_t offset = 0; offset < payload.size(); offset += sizeof number) {
    const std::uint64_t word = word_for(number, offset);
    if (std::memcmp(&payload[offset], &word, std::min(sizeof word, payload.size() - offset)) != 0) {
      return false;
    }
  }
  return payload.size() == size_for(number);
}

}  // namespace railyard::soak
