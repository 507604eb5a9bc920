#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace railyard::perf {

/// Counts values in buckets less than 1% wide. The mean and the maximum are exact.
class Histogram {
 public:
  void record(std::uint64_t value) {
    // Each power of two has the same number of buckets.
    const auto shift = static_cast<unsigned>(std::bit_width(value >> (precision + 1)));
    ++buckets_[(std::size_t{shift} << precision) + (value >> shift)];
    ++count_;
    sum_ += value;
    max_ = std::max(max_, value);
  }
  void clear() { *this = {}; }

  [[nodiscard]] double mean() const;
  [[nodiscard]] std::uint64_t max() const { return max_; }
  /// The least bucket bound that `fraction` of the values do not exceed.
  [[nodiscard]] std::uint64_t quantile(double fraction) const;

 private:
  static constexpr unsigned precision = 7;  // in bits

  std::vector<std::uint64_t> buckets_ = std::vector<std::uint64_t>((65 - precision) << precision);
  std::uint64_t count_ = 0;
  std::uint64_t sum_ = 0;
  std::uint64_t max_ = 0;
};

}  // namespace railyard::perf
