#pragma once

// Which lanes a buffer should leave by. docs/multi-rail.md gives the order and its reasons.

#include <compare>
#include <optional>

#include "base/nid.hpp"
#include "rails/position.hpp"

namespace railyard {

/// What the slow path knows about a pair of rails, whatever is sent over it.
struct PathAttributes {
  bool failed = false;
  unsigned priority = 0;  ///< the operator's, for both rails together
  NetType type = NetType::tcp;
  bool degraded = false;
  Position local{};
  int peer_numa_node = unknown_numa_node;
  std::vector<unsigned> peer_gpu_distances{};

  bool operator==(const PathAttributes&) const = default;
};

/// The GPUs at the two ends of a transfer, each by its place in its own node's topology.
struct Gpus {
  std::optional<unsigned> local{};
  std::optional<unsigned> peer{};

  bool operator==(const Gpus&) const = default;
};

/// Where the two buffers of a transfer lie, as far as that is known.
struct Placement {
  int numa_node = unknown_numa_node;
  int peer_numa_node = unknown_numa_node;
  Gpus gpus{};

  bool operator==(const Placement&) const = default;
};

/// How good a lane is for a transfer. Less is better, and each field only breaks the ties of those
/// before it. The worker breaks what ties are left by each lane's backlog, and then in turn.
struct PathCost {
  bool failed = false;
  unsigned priority = 0;
  NetType type = NetType::tcp;
  bool degraded = false;
  unsigned gpu_distance = 0;
  unsigned peer_gpu_distance = 0;
  unsigned numa_distance = 0;
  bool peer_is_far = false;

  auto operator<=>(const PathCost&) const = default;
};

PathCost cost_of(const PathAttributes& pair, const Placement& buffers);

/// The first step at which `worse` loses to `better`, in words. Empty if they tie.
std::string_view why_outranked(const PathCost& worse, const PathCost& better);

}  // namespace railyard
