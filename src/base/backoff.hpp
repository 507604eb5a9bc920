#pragma once

#include <algorithm>
#include <cstdint>

#include <railyard/types.hpp>

namespace railyard {

/// The wait after `failures` failed connects in a row: doubling from `least` to `most`, and drawn
/// from the upper half of that by `random`, so that nodes which failed together spread out.
constexpr Duration backoff(unsigned failures, Duration least, Duration most, std::uint64_t random) {
  Duration ceiling = least;
  for (; failures > 0 && ceiling < most; --failures) {
    ceiling *= 2;
  }
  ceiling = std::min(ceiling, most);
  const Duration floor = std::max(ceiling / 2, std::min(least, ceiling));
  return floor + Duration(random % static_cast<std::uint64_t>((ceiling - floor).count() + 1));
}

}  // namespace railyard
