#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/nid.hpp"

namespace railyard {

/// The most lanes that a session opens on one pair of rails.
inline constexpr unsigned max_lanes_per_pair = 16;

/// One device of `--net`, as in `o2ib0(mlx5_0:1;sl=3)`.
struct RailSpec {
  Net net;
  std::string device;     ///< empty: every usable device of this kind
  unsigned priority = 0;  ///< lower is preferred
  unsigned lanes = 0;     ///< on each pair of rails; 0 leaves it to the link's speed
  std::map<std::string, std::string, std::less<>> settings;
  /// With no `device`: those that are not to be opened, by the names that their rails would have.
  std::set<std::string> except{};

  /// Writes the rail as `parse_net_spec` reads it.
  [[nodiscard]] std::string to_string() const;
  /// Refuses a setting that is not one of `known`.
  Status allow_only(std::initializer_list<std::string_view> known) const;
  Result<std::uint64_t> number(std::string_view name, std::uint64_t if_absent, std::uint64_t least,
                               std::uint64_t most) const;
};

Result<std::vector<RailSpec>> parse_net_spec(std::string_view text);

}  // namespace railyard
