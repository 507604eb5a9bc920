#pragma once

#include <algorithm>

#include <rte_cycles.h>

#include <railyard/types.hpp>

namespace railyard {

/// The steady clock at the price of a cycle-counter read. It is set from the real one every
/// millisecond, so it needs no calibration worth the name. One thread owns it.
class CycleClock {
 public:
  Deadline read() {
    const std::uint64_t cycles = rte_get_tsc_cycles() - base_cycles_;
    if (cycles >= cycles_per_millisecond_) [[unlikely]] {
      base_ = Clock::now();
      base_cycles_ = rte_get_tsc_cycles();
      return last_ = std::max(last_, base_);
    }
    const Duration elapsed(static_cast<Duration::rep>((cycles * scale_) >> scale_shift));
    return last_ = std::max(last_, base_ + elapsed);
  }

 private:
  static constexpr unsigned scale_shift = 24;

  std::uint64_t cycles_per_millisecond_ = rte_get_tsc_hz() / 1000;
  std::uint64_t scale_ = (std::uint64_t{1'000'000} << scale_shift) / cycles_per_millisecond_;
  std::uint64_t base_cycles_ = rte_get_tsc_cycles();
  Deadline base_ = Clock::now();
  Deadline last_ = base_;
};

}  // namespace railyard
