#pragma once

// Finds the cheaper of two methods by trials, and goes on checking, since cores move.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <utility>

namespace railyard::shm {

/// Chooses between the two values of `Method`, starting with the first. A trial is one timed use of
/// the other method and then one of the current. The other takes over once it has clearly won
/// several trials in a row, so that one interrupted use changes nothing. Each trial that it loses
/// doubles the time to the next. The caller does the timing.
template <class Method>
class Chooser {
 public:
  static constexpr unsigned wins_needed = 2;
  // The uses between trials.
  static constexpr unsigned shortest_interval = 2;
  static constexpr unsigned longest_interval = 512;

  [[nodiscard]] Method current() const { return current_; }

  /// The method that should be timed next, if a trial is due.
  [[nodiscard]] std::optional<Method> due() const {
    if (uses_left_ != 0) {
      return {};
    }
    return other_cost_ != 0 ? current_ : other();
  }

  /// Counts uses that were not timed.
  void count(std::size_t uses) {
    uses_left_ = uses < uses_left_ ? static_cast<std::uint16_t>(uses_left_ - uses) : 0;
  }

  /// Takes the cost of a use of the method that is `due`.
  void record(std::uint64_t cost) {
    const auto capped = static_cast<std::uint32_t>(std::clamp<std::uint64_t>(cost, 1, UINT32_MAX));
    if (other_cost_ == 0) {
      other_cost_ = capped;
      return;
    }
    const bool won = std::exchange(other_cost_, 0) < capped - capped / 8;
    if (!won) {
      rest(std::min(2U * interval_, longest_interval));
    } else if (++wins_ == wins_needed) {
      current_ = other();
      rest(shortest_interval);
    }
  }

 private:
  [[nodiscard]] Method other() const { return Method{current_ == Method{}}; }

  void rest(unsigned interval) {
    wins_ = 0;
    uses_left_ = interval_ = static_cast<std::uint16_t>(interval);
  }

  Method current_{};
  std::uint8_t wins_ = 0;
  std::uint16_t interval_ = shortest_interval;
  std::uint16_t uses_left_ = shortest_interval;
  std::uint32_t other_cost_ = 0;  ///< in the trial that is under way, or 0
};

/// A chooser for each power of two from `smallest` on. The first and the last also take the sizes
/// beyond them.
template <class Method, std::size_t smallest, std::size_t largest>
class ChoosersBySize {
 public:
  Chooser<Method>& operator[](std::size_t size) { return choosers_[index_of(size)]; }
  const Chooser<Method>& operator[](std::size_t size) const { return choosers_[index_of(size)]; }

 private:
  static constexpr std::size_t index_of(std::size_t size) {
    return static_cast<std::size_t>(
               std::bit_width(std::clamp(size, smallest, largest) / smallest)) -
           1;
  }

  std::array<Chooser<Method>, index_of(largest) + 1> choosers_;
};

}  // namespace railyard::shm
