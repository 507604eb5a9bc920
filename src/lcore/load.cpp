#include "lcore/load.hpp"

#include <algorithm>

namespace railyard {

[[gnu::noinline]] void Load::record(Duration length, Deadline now) {
  using std::chrono::seconds;
  const seconds whole = std::chrono::floor<seconds>(now.time_since_epoch());
  Second& second = seconds_[static_cast<std::size_t>(whole.count()) % seconds_.size()];
  longest_ = length;
  second.longest_ns.set(static_cast<std::uint64_t>(length.count()));
  if (now >= second_ends_) {
    second_ends_ = Deadline(whole + seconds(1));
    second.busy_ns_before.set(busy_ns_.get());
    second.number.store(whole.count(), std::memory_order_release);  // Pairs with read().
  }
}

Load::Reading Load::read(Deadline now) const {
  using std::chrono::seconds;
  const std::int64_t current = std::chrono::floor<seconds>(now.time_since_epoch()).count();
  const std::int64_t first_of_share = current - seconds_of_share;
  std::uint64_t longest = 0;
  std::uint64_t busy_before = UINT64_MAX;
  for (const Second& second : seconds_) {
    const std::int64_t number = second.number.load(std::memory_order_acquire);
    if (number >= current - seconds_of_longest) {
      longest = std::max(longest, second.longest_ns.get());
    }
    if (number >= first_of_share) {
      busy_before = std::min(busy_before, second.busy_ns_before.get());
    }
  }
  const std::uint64_t busy = busy_ns_.get();
  const Duration lately(busy - std::min(busy, busy_before));
  const Duration span = now - Deadline(seconds(first_of_share));
  // A long poll may have begun before the span.
  return {Duration(busy), static_cast<unsigned>((std::min(lately, span) * 100 + span / 2) / span),
          Duration(longest)};
}

}  // namespace railyard
