#pragma once

#include <array>
#include <atomic>

#include <railyard/types.hpp>

#include "base/counter.hpp"

namespace railyard {

/// How busy a worker is. The worker writes it, and any thread reads it.
class Load {
 public:
  static constexpr std::int64_t seconds_of_share = 5;
  static constexpr std::int64_t seconds_of_longest = 60;

  struct Reading {
    Duration busy{};
    unsigned busy_percent = 0;  ///< of the last `seconds_of_share`
    Duration longest_poll{};    ///< of the last `seconds_of_longest`
  };

  /// A poll that found work has ended.
  void add_poll(Deadline start, Deadline now) {
    const Duration length = now - start;
    if (length > longest_ || now >= second_ends_) [[unlikely]] {
      record(length, now);
    }
    busy_ns_.add(static_cast<std::uint64_t>(length.count()));
  }

  [[nodiscard]] Reading read(Deadline now) const;

 private:
  /// A second of the clock in which some poll ended.
  struct Second {
    std::atomic<std::int64_t> number = INT64_MIN;
    Counter busy_ns_before;
    Counter longest_ns;
  };

  void record(Duration length, Deadline now);

  Deadline second_ends_{};
  Duration longest_{};  ///< in this second
  Counter busy_ns_;
  /// A few more than are read, so that a reader never meets the one that is being reused.
  std::array<Second, seconds_of_longest + 4> seconds_;
};

}  // namespace railyard
