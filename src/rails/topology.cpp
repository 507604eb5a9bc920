#include "rails/topology.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "rails/machine_xml.hpp"
#include "rails/this_machine.hpp"

namespace railyard {
namespace {

Result<std::size_t> find_gpu(const topo::Machine& machine, std::string_view name) {
  const auto address = topo::PciAddress::parse(name);
  const auto index = parse_number(name, 0, UINT32_MAX);
  for (std::size_t gpu = 0; gpu < machine.gpus.size(); ++gpu) {
    if ((index && *index == gpu) || machine.parts[machine.gpus[gpu]].pci == address) {
      return gpu;
    }
  }
  return fail(Errc::bad_config,
              "gpu-nics: there is no GPU {} among the machine's {}; `railyard topo` lists them",
              quote(name), machine.gpus.size());
}

}  // namespace

Topology::Topology(topo::Machine machine, TopologySettings settings)
    : machine_(std::move(machine)),
      settings_(std::move(settings)),
      nics_of_(topo::assign_nics(machine_)) {}

Result<Topology> Topology::load(const TopologySettings& settings) {
  auto machine = settings.file.empty() ? Result<topo::Machine>(topo::read_this_machine())
                                       : topo::read_machine_file(settings.file);
  if (!machine) {
    return machine.error();
  }
  Topology topology(std::move(*machine), settings);
  if (const Status applied = topology.apply_choices(); !applied) {
    return applied.error();
  }
  return topology;
}

Status Topology::apply_choices() {
  std::set<std::size_t> chosen;
  for (const GpuNics::Choice& choice : settings_.gpu_nics.choices) {
    const auto gpu = find_gpu(machine_, choice.gpu);
    if (!gpu) {
      return gpu.error();
    }
    if (!chosen.insert(*gpu).second) {
      return fail(Errc::bad_config, "gpu-nics: GPU {} is named twice; join its NICs with +", *gpu);
    }
    std::set<topo::PartId> nics;
    for (const std::string& name : choice.nics) {
      const auto found = find_nics(aliases_of(name));
      const auto off_pci = [&](topo::PartId nic) { return !machine_.parts[nic].pci; };
      if (found.empty() || std::ranges::any_of(found, off_pci)) {
        return fail(Errc::bad_config,
                    "gpu-nics: the machine has no PCI NIC {}; `railyard topo` lists them",
                    quote(name));
      }
      nics.insert(found.begin(), found.end());
    }
    nics_of_[*gpu].assign(nics.begin(), nics.end());
  }
  return {};
}

Position Topology::locate(std::string_view device) const {
  const auto aliases = aliases_of(device);
  const auto nics = find_nics(aliases);
  if (settings_.file.empty() && nics.size() < aliases.size()) {
    // The device was plugged in after the load. GPUs keep their indexes only if none came or went.
    const auto now = load(settings_);
    if (now && now->machine_.gpus.size() == machine_.gpus.size()) {
      return now->position_of(now->find_nics(aliases));
    }
  }
  return position_of(nics);
}

std::vector<std::string> Topology::aliases_of(std::string_view device) const {
  if (topo::PciAddress::parse(device)) {
    return {std::string(device)};
  }
  const std::string_view name = device.substr(0, device.find(':'));
  if (!settings_.file.empty()) {
    return {std::string(name)};
  }
  std::vector<std::string> addresses;
  for (const topo::PciAddress& address : topo::pci_functions_of(name)) {
    addresses.push_back(address.to_string());
  }
  return addresses;
}

std::vector<topo::PartId> Topology::find_nics(std::span<const std::string> aliases) const {
  std::vector<topo::PartId> nics;
  for (const std::string& alias : aliases) {
    if (const auto nic = machine_.find_nic(alias)) {
      nics.push_back(*nic);
    }
  }
  return nics;
}

/// A bond is as near as its nearest member, and on a NUMA node only if they all are.
Position Topology::position_of(std::span<const topo::PartId> nics) const {
  Position position;
  if (nics.empty()) {
    return position;
  }
  const topo::Part& first = machine_.parts[nics.front()];
  if (first.pci && nics.size() == 1) {
    position.pci = first.pci->to_string();
  }
  const auto node_of = [&](topo::PartId nic) { return machine_.parts[nic].numa_node; };
  if (first.numa_node != unknown_numa_node &&
      std::ranges::count(nics, first.numa_node, node_of) == std::ssize(nics)) {
    position.numa_node = first.numa_node;
    const int last = machine_.parts[machine_.numa_nodes.back()].number;
    for (int node = 0; node <= last; ++node) {
      position.numa_distances.push_back(
          std::max(machine_.numa_distance(node, first.numa_node), settings_.numa_range));
    }
  }
  for (std::size_t gpu = 0; gpu < machine_.gpus.size(); ++gpu) {
    const auto distance = [&](topo::PartId nic) { return gpu_distance(gpu, nic); };
    position.gpu_distances.push_back(distance(std::ranges::min(nics, {}, distance)));
  }
  return position;
}

unsigned Topology::gpu_distance(std::size_t gpu, topo::PartId nic) const {
  if (std::ranges::count(nics_of_[gpu], nic) > 0) {
    return 0;
  }
  constexpr unsigned step = 1000;  // above any route's length
  const topo::Route route = machine_.route(machine_.gpus[gpu], nic);
  return (static_cast<unsigned>(route.through) + 1) * step + route.length;
}

int numa_node_of(const void* address) {
  // With no target nodes this only asks. get_mempolicy would fault the page in.
  int node = unknown_numa_node;
  const long result = ::syscall(SYS_move_pages, 0L, 1UL, &address, nullptr, &node, 0L);
  return result == 0 && node >= 0 ? node : unknown_numa_node;
}

}  // namespace railyard
