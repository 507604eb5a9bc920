#pragma once

#include <string>
#include <vector>

namespace railyard {

inline constexpr int unknown_numa_node = -1;

/// Where a rail's NIC sits in its machine.
struct Position {
  int numa_node = unknown_numa_node;
  std::string pci{};  ///< as in `0000:53:00.0`; empty for a virtual device
  /// The NIC's distance to each NUMA node, or empty if that is unknown. Distances within
  /// `numa-range` are equal.
  std::vector<unsigned> numa_distances{};
  /// The NIC's distance to each GPU, in the order of their PCI addresses. The NICs that a GPU
  /// should use have the least.
  std::vector<unsigned> gpu_distances{};

  bool operator==(const Position&) const = default;
};

}  // namespace railyard
