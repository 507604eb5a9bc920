#include "pmd/rail.hpp"

namespace railyard::pmd {

void RailContext::linger(Duration interval, Function<bool()> is_needed) {
  const auto place = leftovers.emplace(leftovers.end());
  *place =
      loop.after(interval, [this, place, interval, is_needed = std::move(is_needed)]() mutable {
        leftovers.erase(place);
        if (is_needed()) {
          linger(interval, std::move(is_needed));
        }
      });
}

}  // namespace railyard::pmd
