#pragma once

// Made-up machines, as hwloc would export them.

#include <string>
#include <string_view>

#include <fmt/core.h>

#include "rails/topology.hpp"
#include "support/expect.hpp"
#include "support/scratch.hpp"

namespace railyard::test::hardware {

inline std::string object(std::string_view type, std::string_view attributes,
                          std::string_view inside = {}) {
  return fmt::format("<object type=\"{}\" {}>\n{}</object>\n", type, attributes, inside);
}

inline std::string machine(std::string_view inside, std::string_view after = {}) {
  return fmt::format("<topology version=\"2.0\">\n{}{}</topology>\n", object("Machine", "", inside),
                     after);
}
inline std::string package(std::string_view inside) { return object("Package", "", inside); }
inline std::string group(std::string_view inside) { return object("Group", "", inside); }
inline std::string numa_node(int number, std::string_view cpus = "0x1") {
  return object("NUMANode", fmt::format(R"(os_index="{}" cpuset="{}")", number, cpus));
}
inline std::string numa_distances(std::string_view nodes, std::string_view table) {
  return fmt::format(R"(<distances2 type="NUMANode" name="NUMALatency" indexing="os">)"
                     "<indexes>{}</indexes><u64values>{}</u64values></distances2>",
                     nodes, table);
}

inline std::string host_bridge(std::string_view inside) {
  return object("Bridge", R"(bridge_type="0-1")", inside);
}
inline std::string bridge(std::string_view inside) {
  return object("Bridge", R"(bridge_type="1-1")", inside);
}
/// The port that leads to the switch, the switch, and a port for each of `below`.
template <class... Below>
std::string pci_switch(const Below&... below) {
  return bridge(bridge((bridge(below) + ...)));
}

/// A bare bus number stands for `BUS:00.0`.
inline std::string pci(std::string_view address, std::string_view type,
                       std::string_view inside = {}, double link_gb_per_s = 0) {
  return object("PCIDev",
                fmt::format(R"(pci_busid="{}{}" pci_type="{}" pci_link_speed="{}")", address,
                            address.size() == 2 ? ":00.0" : "", type, link_gb_per_s),
                inside);
}
inline std::string interface(std::string_view name) {
  return object("OSDev", fmt::format(R"(name="{}" osdev_type="2")", name));
}
inline std::string rdma_device(std::string_view name) {
  return object("OSDev", fmt::format(R"(name="{}" osdev_type="3")", name));
}

inline std::string gpu(std::string_view address) { return pci(address, "0302 [10de:2330]"); }
/// Its device is `ibADDRESS`.
inline std::string ib(std::string_view address, double link_gb_per_s = 0) {
  return pci(address, "0207 [15b3:1021]", rdma_device(fmt::format("ib{}", address)), link_gb_per_s);
}
/// Its interface is `ethADDRESS`.
inline std::string ethernet(std::string_view address) {
  return pci(address, "0200 [8086:1521]", interface(fmt::format("eth{}", address)));
}

inline Result<Topology> load(std::string_view xml, std::string_view gpu_nics = {},
                             unsigned numa_range = 0) {
  const Scratch scratch;
  return Topology::load({scratch.file_with(xml), must(parse_gpu_nics(gpu_nics)), numa_range});
}

/// As in `10>11+12 20>21`, with addresses as short as `pci` takes them.
inline std::string assignment(const Topology& topology) {
  const auto address = [&](topo::PartId id) {
    std::string text = topology.machine().parts[id].pci.value_or(topo::PciAddress{}).to_string();
    text.erase(0, text.starts_with("0000:") ? 5 : 0);
    return text.size() == 7 && text.ends_with(":00.0") ? text.substr(0, 2) : text;
  };
  std::string text;
  for (std::size_t gpu = 0; gpu < topology.machine().gpus.size(); ++gpu) {
    text += (gpu > 0 ? " " : "") + address(topology.machine().gpus[gpu]) + ">";
    for (const topo::PartId nic : topology.nics_of(gpu)) {
      text += (text.ends_with('>') ? "" : "+") + address(nic);
    }
  }
  return text;
}

}  // namespace railyard::test::hardware
