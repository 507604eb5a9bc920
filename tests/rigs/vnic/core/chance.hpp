// The seeded source of disorder.
#pragma once

#include <algorithm>
#include <random>

#include "core/fabric.hpp"

namespace vnic {

/// Each queue pair has its own, so that its draws do not depend on what the others do.
class Chance {
 public:
  Chance(const Settings& settings, Place place, std::uint32_t qp) : in_order_(settings.in_order) {
    std::seed_seq seeds{settings.seed, settings.seed >> 32, std::uint64_t{place.host},
                        std::uint64_t{place.device}, std::uint64_t{qp}};
    generator_.seed(seeds);
  }

  [[nodiscard]] bool in_order() const { return in_order_; }

  /// Mostly none, and now and then long enough for many round trips to overtake.
  std::chrono::microseconds delay() {
    const auto lot = generator_() % 1024;
    if (in_order_ || lot >= 256) {
      return {};
    }
    const unsigned ordinary_us = lot < 32 ? 300 : 30;
    return std::chrono::microseconds(1 + generator_() % (lot == 0 ? 3000 : ordinary_us));
  }

  std::uint32_t below(std::uint32_t limit) {
    return static_cast<std::uint32_t>(generator_() % limit);
  }

  void shuffle(std::span<std::uint32_t> values) {
    if (!in_order_) {
      std::shuffle(values.begin(), values.end(), generator_);
    }
  }

 private:
  bool in_order_;
  std::mt19937 generator_;
};

}  // namespace vnic
