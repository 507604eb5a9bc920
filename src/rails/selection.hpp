#pragma once

#include <span>
#include <vector>

#include "base/nid.hpp"

namespace railyard {

/// A local rail and a rail of the peer that could carry a lane.
struct RailPair {
  unsigned local = 0;
  unsigned remote = 0;
  unsigned priority = 0;  ///< the operator's; lower is preferred
  NetType type = NetType::tcp;
  unsigned distance = 0;  ///< the driver's; lower is preferred
};

/// Best first: by priority, then driver class, then distance. Among the best, `turn` picks which
/// leads, so that sessions spread over equal rails.
std::vector<RailPair> rank(std::vector<RailPair> pairs, unsigned turn);

}  // namespace railyard
