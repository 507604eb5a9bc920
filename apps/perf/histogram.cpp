#include "perf/histogram.hpp"

#include <cmath>

namespace railyard::perf {

double Histogram::mean() const {
  return count_ == 0 ? 0 : static_cast<double>(sum_) / static_cast<double>(count_);
}

std::uint64_t Histogram::quantile(double fraction) const {
  const auto rank = static_cast<std::uint64_t>(std::ceil(fraction * static_cast<double>(count_)));
  std::uint64_t below = 0;
  for (std::size_t index = 0; index < buckets_.size(); ++index) {
    below += buckets_[index];
    if (below >= rank) {
      const std::size_t shift = std::max<std::size_t>(index >> precision, 1) - 1;
      const std::uint64_t bound = ((index - (shift << precision) + 1) << shift) - 1;
      return std::min(bound, max_);
    }
  }
  return max_;
}

}  // namespace railyard::perf
