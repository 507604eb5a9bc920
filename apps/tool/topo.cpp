#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "common/json.hpp"
#include "common/output.hpp"
#include "rails/topology.hpp"
#include "tool/commands.hpp"

namespace railyard::apps {
namespace {

using topo::Machine;
using topo::NicKind;
using topo::Part;
using topo::PartId;

std::string pci_of(const Part& part) { return part.pci ? part.pci->to_string() : ""; }

std::vector<std::string> names_of(const Part& nic) {
  std::vector<std::string> names = nic.rdma_devices;
  std::ranges::copy_if(nic.interfaces, std::back_inserter(names), [&](const std::string& name) {
    return nic.rdma_devices.empty() || name != nic.rdma_devices.front();
  });
  return names;
}

/// What joins a GPU to the farthest of its NICs.
std::string_view reach_of(const Topology& topology, std::size_t gpu) {
  constexpr std::array<std::string_view, 5> words = {"switch", "host bridge", "NUMA node",
                                                     "package", "machine"};
  const Machine& machine = topology.machine();
  const auto route = [&](PartId nic) { return machine.route(machine.gpus[gpu], nic); };
  const auto nics = topology.nics_of(gpu);
  if (nics.empty()) {
    return {};
  }
  return words.at(static_cast<std::size_t>(route(std::ranges::max(nics, {}, route)).through));
}

/// What the operator may not expect.
std::vector<std::string> notes_on(const Machine& machine) {
  if (machine.nics.empty()) {
    return {"This machine has no NIC; Railyard can use only shared memory and virtual interfaces."};
  }
  if (machine.gpus.empty()) {
    return {"This machine has no GPU."};
  }
  const auto kind = [&](PartId nic) { return machine.parts[nic].nic_kind(); };
  switch (kind(std::ranges::min(machine.nics, {}, kind))) {
    case NicKind::rdma_without_driver:
      return {"No NIC has an RDMA device; load the RDMA driver before using these NICs."};
    case NicKind::plain:
      return {"This machine has no RDMA NIC, so its GPUs use plain ones."};
    default:
      return {};
  }
}

/// -1 if unknown, as in sysfs.
Json numa_json(const Part& part) { return Json::parse(std::to_string(part.numa_node)).value(); }

template <class Range, class Convert>
Json json_list(const Range& items, Convert convert) {
  std::vector<Json> list;
  list.reserve(std::size(items));
  for (const auto& item : items) {
    list.emplace_back(convert(item));
  }
  return Json::array(list);
}

void print_json(const Topology& topology) {
  const Machine& machine = topology.machine();
  const auto address = [&](PartId id) { return pci_of(machine.parts[id]); };
  std::size_t index = 0;
  const auto gpu_json = [&](PartId id) {
    const std::size_t gpu = index++;
    return Json::object({{"pci", address(id)},
                         {"numa", numa_json(machine.parts[id])},
                         {"nics", json_list(topology.nics_of(gpu), address)},
                         {"through", reach_of(topology, gpu)},
                         {"model", machine.parts[id].model}});
  };
  const auto nic_json = [&](PartId id) {
    const Part& nic = machine.parts[id];
    return Json::object({{"pci", address(id)},
                         {"numa", numa_json(nic)},
                         {"rdma", nic.nic_kind() == NicKind::rdma},
                         {"devices", json_list(names_of(nic), std::identity{})},
                         {"model", nic.model}});
  };
  const auto node_json = [&](PartId id) {
    const Part& node = machine.parts[id];
    return Json::object({{"numa", numa_json(node)}, {"cpus", node.cpus.value_or("")}});
  };
  print_line(Json::object({{"gpus", json_list(machine.gpus, gpu_json)},
                           {"nics", json_list(machine.nics, nic_json)},
                           {"numa_nodes", json_list(machine.numa_nodes, node_json)},
                           {"notes", json_list(notes_on(machine), std::identity{})}})
                 .dump());
}

class TreeDrawing {
 public:
  explicit TreeDrawing(const Topology& topology)
      : topology_(topology), machine_(topology.machine()), children_(machine_.parts.size()) {
    for (PartId id = 1; id < machine_.parts.size(); ++id) {
      children_[machine_.parts[id].parent].push_back(id);
    }
  }

  void print() const {
    struct Line {
      PartId part;
      std::string lead;
      std::string indent;  ///< of its children
    };
    for (std::vector<Line> pending = {{0, "", ""}}; !pending.empty();) {
      const Line line = std::move(pending.back());
      pending.pop_back();
      print_line(line.lead + printable(label(line.part)));
      const std::vector<PartId>& children = children_[line.part];
      for (auto child = children.rbegin(); child != children.rend(); ++child) {
        const bool last = child == children.rbegin();
        pending.push_back({skip_chain(*child), line.indent + (last ? "`- " : "|- "),
                           line.indent + (last ? "   " : "|  ")});
      }
    }
  }

 private:
  /// Past ports and groups that lead to one thing only.
  [[nodiscard]] PartId skip_chain(PartId id) const {
    const auto joins = [](Part::Kind kind) {
      return kind == Part::Kind::bridge || kind == Part::Kind::group;
    };
    while (joins(machine_.parts[id].kind) && children_[id].size() == 1) {
      id = children_[id].front();
    }
    return id;
  }

  [[nodiscard]] std::string label(PartId id) const {
    const Part& part = machine_.parts[id];
    switch (part.kind) {
      case Part::Kind::machine:
        return "Machine";
      case Part::Kind::package:
        return part.number < 0 ? "Package" : fmt::format("Package {}", part.number);
      case Part::Kind::numa_node:
        return fmt::format("NUMA node {}{}", part.number, cpus_text(part));
      case Part::Kind::host_bridge:
        return "Host bridge" +
               (part.pci ? fmt::format(" {:04x}:{:02x}", part.pci->domain, part.pci->bus) : "");
      case Part::Kind::bridge:
        return fmt::format("{} {}", is_switch(id) ? "Switch" : "Port", pci_of(part));
      case Part::Kind::gpu:
        return gpu_label(id);
      case Part::Kind::nic:
        return nic_label(part);
      default:
        return "Group";
    }
  }

  /// A switch has ports below it; a port has the functions of one card.
  [[nodiscard]] bool is_switch(PartId bridge) const {
    return std::ranges::any_of(children_[bridge], [&](PartId child) {
      return machine_.parts[child].kind == Part::Kind::bridge;
    });
  }

  static std::string cpus_text(const Part& node) {
    if (!node.cpus) {
      return {};
    }
    return node.cpus->empty() ? "  no CPUs" : "  CPUs " + *node.cpus;
  }

  static std::string model_text(const Part& part) {
    if (!part.model.empty()) {
      return "  " + part.model;
    }
    return part.pci ? fmt::format("  [{:04x}:{:04x}]", part.type.vendor, part.type.device) : "";
  }

  static std::string nic_label(const Part& nic) {
    std::vector<std::string> words = names_of(nic);
    if (nic.pci) {
      words.insert(words.begin(), pci_of(nic));
    }
    return fmt::format("{} {}{}{}", nic.nic_kind() == NicKind::rdma ? "RDMA NIC" : "NIC",
                       join(words, " "), model_text(nic),
                       nic.nic_kind() == NicKind::rdma_without_driver ? "  (no RDMA device)" : "");
  }

  [[nodiscard]] std::string gpu_label(PartId id) const {
    const auto gpu =
        static_cast<std::size_t>(std::ranges::find(machine_.gpus, id) - machine_.gpus.begin());
    std::vector<std::string> nics;
    for (const PartId nic : topology_.nics_of(gpu)) {
      const std::vector<std::string> names = names_of(machine_.parts[nic]);
      nics.push_back(names.empty() ? pci_of(machine_.parts[nic]) : names.front());
    }
    const Part& part = machine_.parts[id];
    return fmt::format("GPU {} {}{}  -> {}", gpu, pci_of(part), model_text(part),
                       nics.empty()
                           ? "no NIC"
                           : fmt::format("{} (same {})", join(nics), reach_of(topology_, gpu)));
  }

  const Topology& topology_;
  const Machine& machine_;
  std::vector<std::vector<PartId>> children_;
};

Status show_topology(Arguments& arguments) {
  // The node's settings apply, so that `topo --config FILE` shows what that node would do.
  const auto given = [&](std::string_view option, std::string_view setting) {
    return arguments.has(option) ? arguments.text(option) : arguments.config().get(setting);
  };
  const TopologySettings settings{
      .file = given("--xml", "topology-file"),
      .gpu_nics = arguments.take("--gpu-nics", parse_gpu_nics(given("--gpu-nics", "gpu-nics")))};
  if (arguments.has("--xml") && settings.file.empty()) {
    arguments.refuse("--xml: the name is empty; leave the option out to see this machine");
  }
  const auto topology = arguments.status() ? Topology::load(settings) : arguments.status().error();
  if (!topology) {
    return topology.error();
  }
  if (arguments.has("--json")) {
    print_json(*topology);
    return {};
  }
  TreeDrawing(*topology).print();
  for (const std::string& note : notes_on(topology->machine())) {
    print_line("\n" + note);
  }
  return {};
}

}  // namespace

Command topo_command() {
  return {"topo",
          "Draw a machine, with the NICs that each GPU uses",
          {{"--xml", "FILE", "An hwloc export to read, in place of this machine"},
           {"--gpu-nics", "GPU=NIC+NIC,...", "Choose the NICs of some GPUs"},
           json_option},
          show_topology};
}

}  // namespace railyard::apps
