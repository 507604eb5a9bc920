#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <railyard/result.hpp>

#include "rails/gpu_nics.hpp"
#include "rails/machine.hpp"
#include "rails/position.hpp"

namespace railyard {

struct TopologySettings {
  std::string file{};  ///< hwloc XML; empty for this machine
  GpuNics gpu_nics{};
  unsigned numa_range = 0;  ///< NUMA distances up to this count as equal
};

/// A machine, and the NICs that its GPUs use. Immutable, so any thread may ask.
class Topology {
 public:
  /// Fails only for a bad `file` or `gpu_nics`.
  static Result<Topology> load(const TopologySettings& settings);

  /// Finds the position of an interface, or of an RDMA device with an optional `:PORT`. That of
  /// anything else is unknown. It reads sysfs, unless the topology is from a file.
  [[nodiscard]] Position locate(std::string_view device) const;

  [[nodiscard]] const topo::Machine& machine() const { return machine_; }
  /// `gpu` is an index into `machine().gpus`.
  [[nodiscard]] std::span<const topo::PartId> nics_of(std::size_t gpu) const {
    return nics_of_[gpu];
  }

 private:
  Topology(topo::Machine machine, TopologySettings settings);

  Status apply_choices();
  /// Names or PCI addresses that `Machine::find_nic` may know the device by.
  [[nodiscard]] std::vector<std::string> aliases_of(std::string_view device) const;
  [[nodiscard]] std::vector<topo::PartId> find_nics(std::span<const std::string> aliases) const;
  [[nodiscard]] Position position_of(std::span<const topo::PartId> nics) const;
  [[nodiscard]] unsigned gpu_distance(std::size_t gpu, topo::PartId nic) const;

  topo::Machine machine_;
  TopologySettings settings_;
  std::vector<std::vector<topo::PartId>> nics_of_;
};

/// The NUMA node of the page at `address`, which is unknown if the page is not in memory yet. It
/// makes one system call, which leaves the page as it is.
int numa_node_of(const void* address);

}  // namespace railyard
