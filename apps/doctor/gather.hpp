#pragma once

// Asks the real libraries, /proc and /sys. Nothing here judges, and nothing changes the machine.

#include <filesystem>

#include <railyard/config.hpp>

#include "doctor/facts.hpp"
#include "rails/topology.hpp"

namespace railyard::doctor {

/// Forks, so it comes before any thread is started.
AttachFacts try_attach();
KeyFacts gather_key(const Config& config);
MemoryFacts gather_memory(const EalMemory& eal);
RdmaFacts gather_rdma(const Topology& topology);
GpuFacts gather_gpus(const Topology& topology, const RdmaFacts& rdma);
std::vector<SharedSubnet> gather_subnets(std::span<const NodeStatus::Rail> rails);
/// `status` is a node's, as JSON.
Layout gather_layout(std::string_view status, const Topology& topology, unsigned numa_range);

// For /proc and /sys, where what is missing is empty, or zero.
std::string text_in(const std::filesystem::path& file);
std::size_t number_in(const std::filesystem::path& file);
/// Sorted.
std::vector<std::string> names_in(const std::filesystem::path& folder);

}  // namespace railyard::doctor
