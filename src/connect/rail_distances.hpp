#pragma once

#include "connect/rail_set.hpp"

namespace railyard {

/// The drivers' distance from each local rail to each rail of one peer, in a byte for each pair.
class RailDistances {
 public:
  /// Asks the drivers again about the rails that have changed. Returns whether the rails should be
  /// paired anew, which a link that only goes down or up does not call for.
  bool update(std::span<LocalRail* const> rails, std::span<const pmd::RailInfo> local,
              std::span<const pmd::RailInfo> remote, const pmd::Route& route);
  /// Has the next `update` ask about every pair, since the route may have changed.
  void doubt();

  /// By the rails' places at the last `update`. Nothing, if this side cannot connect the two.
  [[nodiscard]] std::optional<unsigned> between(std::size_t local, std::size_t remote) const {
    const std::uint8_t distance = table_[local * remote_.size() + remote];
    return distance != unreachable ? std::optional<unsigned>(distance) : std::nullopt;
  }

 private:
  static constexpr std::uint8_t unreachable = UINT8_MAX;

  struct End {
    std::uint16_t id = 0;
    unsigned priority = 0;
    std::size_t state = 0;  ///< a hash of what a driver goes by

    bool operator==(const End&) const = default;
  };

  static std::vector<End> ends_of(std::span<const pmd::RailInfo> rails);

  std::vector<End> local_;
  std::vector<End> remote_;
  std::vector<std::uint8_t> table_;
};

}  // namespace railyard
