#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <railyard/result.hpp>

namespace railyard {

/// A change to a running node's rails. Traffic carries on, and peers are told.
struct RailChange {
  /// The values travel to other processes: new ones go at the end.
  enum class Kind : std::uint8_t {
    add,
    remove,        ///< ends when the rail's traffic has moved to others
    set_priority,  ///< to `value`; lower is preferred
    set_health,    ///< to `value`, from 0 to 1000; probes then raise it as after a failure

    // Faults, for drills. A rail has one at a time.
    drop,   ///< `share` of the frames that this node sends on the rail
    delay,  ///< each of those frames, by `delay`
    fail,   ///< as if its link were down
    clear,
  };

  Kind kind = Kind::add;
  /// The rails to add, as for `--net`. Other changes take a NID, a net, a device or `NET(DEVICE)`,
  /// and a fault also takes `all`.
  std::string rails{};
  unsigned value = 0;
  double share = 1;
  Duration delay{};
  /// A fault ends by itself after this, unless it is zero.
  Duration duration{};
  detail::Reserved<4> reserved{};
};

/// Changes the node of this name, which must run on this host as this user.
RAILYARD_API Status change_rails(std::string_view name, const RailChange& change);

}  // namespace railyard
