#include <algorithm>

#include <fmt/core.h>

#include "base/fd.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "doctor/gather.hpp"
#include "gpudirect/cuda.hpp"
#include "verbs/memory.hpp"

namespace railyard::doctor {
namespace {

constexpr unsigned nvidia_vendor = 0x10de;
constexpr unsigned most_gpus = 256;
constexpr std::size_t trial_size = 2 * mib;

/// Empty if no RDMA device can be opened.
std::string nearest_nic(std::string_view pci, const Topology& topology, const RdmaFacts& rdma) {
  const topo::Machine& machine = topology.machine();
  const auto gpu = std::ranges::find(machine.gpus, topo::PciAddress::parse(lower_case(pci)),
                                     [&](topo::PartId part) { return machine.parts[part].pci; });
  const auto index = static_cast<std::size_t>(gpu - machine.gpus.begin());
  std::optional<std::pair<unsigned, std::string>> nearest;
  for (const RdmaDevice& device : rdma.devices) {
    if (!device.ports.empty()) {
      const std::vector<unsigned> distances = topology.locate(device.name).gpu_distances;
      const std::pair candidate(index < distances.size() ? distances[index] : UINT_MAX,
                                device.name);
      nearest = std::min(nearest.value_or(candidate), candidate);
    }
  }
  return nearest ? nearest->second : "";
}

Status try_mappings(DeviceProvider& cuda, unsigned ordinal, GpuTrial& trial) {
  const auto memory = cuda.allocate(ordinal, trial_size);
  const auto allocation = memory ? cuda.recognise(memory->get()) : memory.error();
  if (!allocation) {
    return allocation.error();
  }
  trial.nic_can_map = allocation->value_or(DeviceAllocation{}).nic_can_map;
  if (trial.nic.empty() || !trial.nic_can_map) {
    return {};
  }
  const auto device = verbs::Device::open(trial.nic);
  if (!device) {
    return device.error();
  }
  const MutableBytes range(memory->get(), trial_size);
  const auto map = [&](const DmaBuf* exported) {
    const auto region = verbs::pin(**device, range, Rights::none, exported);
    return region ? Status() : region.error();
  };
  const auto exported = cuda.export_dma_buf(ordinal, range);
  const Fd file(exported ? exported->fd : -1);
  trial.dma_buf = exported ? map(&*exported) : exported.error();
  trial.peermem = map(nullptr);
  return {};
}

}  // namespace

GpuFacts gather_gpus(const Topology& topology, const RdmaFacts& rdma) {
  GpuFacts facts;
  for (const topo::PartId gpu : topology.machine().gpus) {
    facts.on_pci += topology.machine().parts[gpu].type.vendor == nvidia_vendor ? 1U : 0U;
  }
  const auto provider = cuda::make_provider(cuda::Load::always);
  if (!provider) {
    facts.cuda = provider.error();
    return facts;
  }
  for (unsigned ordinal = 0; ordinal < most_gpus; ++ordinal) {
    const auto pci = (*provider)->pci_address(ordinal);
    if (!pci) {
      // A provider has no count of its devices, only this answer for the one past the last.
      if (ordinal == 0 || !pci.error().detail().starts_with("there is no GPU")) {
        facts.cuda = pci.error();
      }
      break;
    }
    GpuTrial trial{fmt::format("cuda:{}", ordinal), nearest_nic(*pci, topology, rdma)};
    trial.allocated = try_mappings(**provider, ordinal, trial);
    facts.trials.push_back(std::move(trial));
  }
  return facts;
}

}  // namespace railyard::doctor
