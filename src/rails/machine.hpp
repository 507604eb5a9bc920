#pragma once

// What matters of a machine's hardware, as plain data.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rails/position.hpp"

namespace railyard::topo {

/// An index into `Machine::parts`.
using PartId = std::size_t;

struct PciAddress {
  unsigned domain = 0;
  unsigned bus = 0;
  unsigned device = 0;
  unsigned function = 0;

  /// Reads `0000:53:00.0`, or `53:00.0` for domain 0.
  static std::optional<PciAddress> parse(std::string_view text);
  [[nodiscard]] std::string to_string() const;
  auto operator<=>(const PciAddress&) const = default;
};

/// What a PCI function says that it is.
struct PciType {
  unsigned class_code = 0;  ///< class and subclass
  unsigned vendor = 0;
  unsigned device = 0;

  /// A management controller's display, integrated graphics and an NVSwitch do not count.
  [[nodiscard]] bool is_gpu(const PciAddress& address) const;
  [[nodiscard]] bool is_nic() const;
  [[nodiscard]] bool is_rdma_hardware() const;
  auto operator<=>(const PciType&) const = default;
};

/// The kinds of NIC, from the most to the least wanted for a GPU.
enum class NicKind : std::uint8_t { rdma, rdma_without_driver, plain };

struct Part {
  enum class Kind : std::uint8_t {
    machine,
    package,
    group,  ///< any other set of CPUs: a die, a cluster, a cache
    numa_node,
    host_bridge,
    bridge,
    gpu,
    nic,
    other_device,
  };

  Kind kind = Kind::machine;
  PartId parent = 0;
  int number = -1;                    ///< the kernel's, of a package or a NUMA node
  int numa_node = unknown_numa_node;  ///< the one node that it is local to
  std::optional<std::string> cpus{};  ///< of a NUMA node, as in `0-23,48-71`
  std::optional<PciAddress> pci{};    ///< absent for a NIC that is not on PCI
  PciType type{};
  double link_gb_per_s = 0;  ///< of its PCIe link; 0 if unknown
  std::string model{};       ///< foreign text, as are the names
  std::vector<std::string> rdma_devices{};
  std::vector<std::string> interfaces{};

  [[nodiscard]] NicKind nic_kind() const;
};

/// Distances are on the scale of the firmware's table.
inline constexpr unsigned local_numa_distance = 10;
inline constexpr unsigned remote_numa_distance = 20;

/// The way from a GPU to a NIC.
struct Route {
  enum class Through : std::uint8_t { pci_switch, host_bridge, numa_node, package, machine };

  Through through = Through::machine;
  /// The number of bridges up to the common switch or, beyond a NUMA node, the NUMA distance.
  unsigned length = 0;

  auto operator<=>(const Route&) const = default;
};

struct Machine {
  /// The machine comes first, and every part after its parent.
  std::vector<Part> parts;
  std::vector<PartId> numa_nodes;  ///< by number
  std::vector<PartId> gpus;        ///< by PCI address
  std::vector<PartId> nics;        ///< by PCI address
  /// The distances, by the numbers of two NUMA nodes. Empty if the firmware gave none.
  std::map<int, std::map<int, unsigned>> numa_distances;

  /// Fills in the lists, and each part's NUMA node, once `parts` is complete.
  void index();

  /// Finds a NIC by the name of an interface or an RDMA device, or by its PCI address.
  [[nodiscard]] std::optional<PartId> find_nic(std::string_view name) const;
  [[nodiscard]] unsigned numa_distance(int from, int to) const;
  [[nodiscard]] Route route(PartId gpu, PartId nic) const;
};

}  // namespace railyard::topo
