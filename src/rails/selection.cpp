#include "rails/selection.hpp"

#include <algorithm>
#include <tuple>

namespace railyard {

std::vector<RailPair> rank(std::vector<RailPair> pairs, unsigned turn) {
  const auto merit = [](const RailPair& pair) {
    return std::tuple(pair.priority, pair.type, pair.distance);
  };
  std::ranges::sort(pairs, {}, [&](const RailPair& pair) {
    return std::tuple(merit(pair), pair.local, pair.remote);
  });
  if (!pairs.empty()) {
    const auto best = std::ranges::equal_range(pairs, merit(pairs.front()), {}, merit);
    std::ranges::rotate(best, best.begin() + turn % std::ssize(best));
  }
  return pairs;
}

}  // namespace railyard
