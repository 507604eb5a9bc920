#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <random>

#include <railyard/types.hpp>

namespace railyard::soak {

/// Draws the same choices from a seed with every standard library.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t seed() { return engine_(); }
  std::size_t below(std::size_t limit) { return engine_() % limit; }
  bool one_in(std::size_t times) { return below(times) == 0; }
  /// From 1 to `most`. Half are of the same order as `most`, since races need time to happen.
  std::size_t size(std::size_t most) {
    return 1 + below(most >> (one_in(2) ? 0 : below(std::bit_width(most))));
  }
  /// About as long as an operation takes.
  Duration moment() { return std::chrono::microseconds(size(400)); }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace railyard::soak
