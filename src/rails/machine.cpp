#include "rails/machine.hpp"

#include <algorithm>
#include <charconv>

#include <fmt/core.h>

namespace railyard::topo {
namespace {

using Kind = Part::Kind;

namespace pci_class {
constexpr unsigned network = 0x02;  // with any subclass
constexpr unsigned infiniband = 0x0207;
constexpr unsigned fabric = 0x0208;
constexpr unsigned vga = 0x0300;
constexpr unsigned three_d = 0x0302;
constexpr unsigned other_display = 0x0380;
constexpr unsigned infiniband_bus = 0x0c06;
constexpr unsigned accelerator = 0x1200;
}  // namespace pci_class

namespace pci_vendor {
constexpr unsigned amd = 0x1002;
constexpr unsigned nvidia = 0x10de;
constexpr unsigned mellanox = 0x15b3;
constexpr unsigned amazon = 0x1d0f;
constexpr unsigned habana = 0x1da3;
constexpr unsigned intel = 0x8086;
}  // namespace pci_vendor

/// The NUMA nodes in some subtree.
struct Nodes {
  int lowest = unknown_numa_node;
  PartId holder = 0;
  bool scattered = false;  ///< they do not all serve the same CPUs

  [[nodiscard]] bool empty() const { return lowest == unknown_numa_node; }
  void add(const Nodes& more) {
    if (empty()) {
      *this = more;
    } else if (!more.empty()) {
      // Of the nodes on one set of CPUs, the ordinary memory is numbered before HBM and CXL.
      lowest = std::min(lowest, more.lowest);
      scattered = scattered || more.scattered || holder != more.holder;
    }
  }
};

void find_numa_nodes(std::vector<Part>& parts) {
  std::vector<Nodes> below(parts.size());
  for (PartId id = parts.size() - 1; id > 0; --id) {
    const Part& part = parts[id];
    // No device is local to a node without CPUs, such as a GPU's own memory.
    if (part.kind == Kind::numa_node && !(part.cpus && part.cpus->empty())) {
      below[id].add({.lowest = part.number, .holder = part.parent});
    }
    below[part.parent].add(below[id]);
  }
  for (PartId id = 0; id < parts.size(); ++id) {
    Part& part = parts[id];
    if (part.kind == Kind::numa_node) {
      part.numa_node = part.number;
    } else if (below[id].empty()) {
      part.numa_node = parts[part.parent].numa_node;
    } else if (!below[id].scattered) {
      part.numa_node = below[id].lowest;
    }
  }
}

bool is_in_package(const std::vector<Part>& parts, PartId id) {
  while (id != 0 && parts[id].kind != Kind::package) {
    id = parts[id].parent;
  }
  return id != 0;
}

}  // namespace

std::optional<PciAddress> PciAddress::parse(std::string_view text) {
  bool valid = true;
  const auto take_last = [&](char separator, unsigned most) {
    const std::size_t start = text.rfind(separator) + 1;  // 0 if there is none
    const std::string_view field = text.substr(start);
    unsigned value = 0;
    const auto [end, error] = std::from_chars(field.begin(), field.end(), value, 16);
    valid = valid && error == std::errc{} && end == field.end() && value <= most && start != 1;
    text = text.substr(0, std::max<std::size_t>(start, 1) - 1);
    return value;
  };
  PciAddress address;
  address.function = take_last('.', 7);
  address.device = take_last(':', 0x1f);
  address.bus = take_last(':', 0xff);
  address.domain = text.empty() ? 0 : take_last(':', 0xffffffff);
  return valid && text.empty() ? std::optional(address) : std::nullopt;
}

std::string PciAddress::to_string() const {
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", domain, bus, device, function);
}

bool PciType::is_gpu(const PciAddress& address) const {
  const bool display = class_code == pci_class::vga || class_code == pci_class::other_display;
  if (class_code == pci_class::three_d) {
    return true;
  }
  switch (vendor) {
    case pci_vendor::nvidia:
      return display;
    case pci_vendor::amd: {
      const bool console_chip = device >= 0x4000 && device < 0x6000;  // Rage XL, ES1000
      return (display && !console_chip) || class_code == pci_class::accelerator;
    }
    case pci_vendor::intel: {
      const bool integrated = address.bus == 0 && address.device == 2;
      return display && !integrated;
    }
    case pci_vendor::habana:
      return class_code == pci_class::accelerator;
    default:
      return false;
  }
}

bool PciType::is_nic() const {
  return class_code >> 8U == pci_class::network || class_code == pci_class::infiniband_bus;
}

bool PciType::is_rdma_hardware() const {
  const bool efa = vendor == pci_vendor::amazon && device >> 4U == 0xefa;
  return efa || vendor == pci_vendor::mellanox || class_code == pci_class::infiniband ||
         class_code == pci_class::fabric || class_code == pci_class::infiniband_bus;
}

NicKind Part::nic_kind() const {
  if (!rdma_devices.empty()) {
    return NicKind::rdma;
  }
  return type.is_rdma_hardware() ? NicKind::rdma_without_driver : NicKind::plain;
}

void Machine::index() {
  find_numa_nodes(parts);
  for (PartId id = 0; id < parts.size(); ++id) {
    if (parts[id].kind == Kind::numa_node) {
      numa_nodes.push_back(id);
    } else if (parts[id].kind == Kind::gpu) {
      gpus.push_back(id);
    } else if (parts[id].kind == Kind::nic) {
      nics.push_back(id);
    }
  }
  const auto address = [&](PartId id) { return std::pair(parts[id].pci, id); };
  std::ranges::sort(numa_nodes, {}, [&](PartId id) { return parts[id].number; });
  std::ranges::sort(gpus, {}, address);
  std::ranges::sort(nics, {}, address);
}

std::optional<PartId> Machine::find_nic(std::string_view name) const {
  const auto address = PciAddress::parse(name);
  const auto found = std::ranges::find_if(nics, [&](PartId id) {
    const Part& nic = parts[id];
    return (address && nic.pci == address) || std::ranges::count(nic.rdma_devices, name) > 0 ||
           std::ranges::count(nic.interfaces, name) > 0;
  });
  return found == nics.end() ? std::nullopt : std::optional(*found);
}

unsigned Machine::numa_distance(int from, int to) const {
  if (const auto row = numa_distances.find(from); row != numa_distances.end()) {
    if (const auto cell = row->second.find(to); cell != row->second.end()) {
      return cell->second;
    }
  }
  return from == to && from != unknown_numa_node ? local_numa_distance : remote_numa_distance;
}

Route Machine::route(PartId gpu, PartId nic) const {
  // A parent's index is below its child's, so the higher of the two is never the common ancestor.
  PartId common = gpu;
  unsigned climbed = 0;
  for (PartId other = nic; common != other;) {
    if (common > other) {
      common = parts[common].parent;
      ++climbed;
    } else {
      other = parts[other].parent;
    }
  }
  const int from = parts[gpu].numa_node;
  const int to = parts[nic].numa_node;
  if (parts[common].kind == Kind::bridge) {
    return {Route::Through::pci_switch, climbed};
  }
  if (parts[common].kind == Kind::host_bridge) {
    return {Route::Through::host_bridge};
  }
  if (from == to && from != unknown_numa_node) {
    return {Route::Through::numa_node};
  }
  return {is_in_package(parts, common) ? Route::Through::package : Route::Through::machine,
          numa_distance(from, to)};
}

}  // namespace railyard::topo
