#pragma once

// Which pairs of rails a session keeps a lane on.

#include <optional>
#include <span>
#include <vector>

#include "rails/selection.hpp"

namespace railyard {

/// A local rail and a rail of the peer, by their ids.
struct RailPair {
  std::uint16_t local = 0;
  std::uint16_t remote = 0;

  auto operator<=>(const RailPair&) const = default;
};

/// A pair that is up at both ends.
struct Candidate {
  RailPair rails{};
  unsigned distance = 0;  ///< the driver's: how unlikely the two are to be cabled as partners
  PathAttributes attributes{};
  bool tried = false;
};

enum class Use : std::uint8_t {
  lane,       ///< or, while the pair has failed, attempts at one
  redundant,  ///< both rails have a lane with another partner
  detour,     ///< both rails have a nearer partner
  not_needed  ///< the best pair is shared memory, which fails only with the peer
};

/// Decides each candidate's use. Every rail of either side gets a lane with its nearest working
/// partner on each NUMA node of the other side, and the NICs of the session's `gpus` are joined. A
/// pair that fails stays in the plan, and takes no working pair out of it.
std::vector<Use> plan_lanes(std::span<const Candidate> candidates, std::span<const Gpus> gpus = {});

/// Chooses, among the `partners` that `plan_lanes` gives when all pairs work, the lanes of a
/// session with no bulk data: the best for a worker on `numa_node`, and a standby. If those two
/// share a rail or a driver, a third that does not joins them, as do the next `extra`. Pairs that
/// were tried and are unwell stay too, to be probed. Nothing, if so many are unwell that the
/// session needs the whole plan.
std::optional<std::vector<Use>> first_lanes(std::span<const Candidate> partners, int numa_node,
                                            std::uint32_t turn, unsigned extra = 0);

}  // namespace railyard
