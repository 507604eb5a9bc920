#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>

#include <railyard/types.hpp>

namespace railyard::sim {

/// SplitMix64, with draws of its own: the standard library's distributions differ between vendors.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(mix(seed)) {}

  static std::uint64_t mix(std::uint64_t value) {
    value = (value ^ (value >> 30U)) * 0xbf58476d1ce4e5b9;
    value = (value ^ (value >> 27U)) * 0x94d049bb133111eb;
    return value ^ (value >> 31U);
  }

  std::uint64_t next() { return mix(state_ += 0x9e3779b97f4a7c15); }
  /// `limit` is from 1 to 2^32.
  std::size_t below(std::size_t limit) { return ((next() >> 32U) * limit) >> 32U; }
  std::size_t between(std::size_t least, std::size_t most) {
    return least + below(most - least + 1);
  }
  bool chance(unsigned percent) { return percent != 0 && below(100) < percent; }

  /// Each order of magnitude is as likely as any other.
  std::size_t scale(std::size_t least, std::size_t most) {
    const std::size_t top = std::size_t{1} << between(std::bit_width(least), std::bit_width(most));
    return between(std::max(least, top / 2), std::min(most, top));
  }
  Duration scale(Duration least, Duration most) {
    return Duration(
        scale(static_cast<std::size_t>(least.count()), static_cast<std::size_t>(most.count())));
  }
  Duration up_to(Duration most) {
    return Duration(below(static_cast<std::size_t>(most.count()) + 1));
  }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }
  template <class Container>
  auto& among(Container& values) {
    return values[below(values.size())];
  }

 private:
  std::uint64_t state_;
};

}  // namespace railyard::sim
