#pragma once

#include <span>
#include <string>
#include <vector>

#include "lcore/eal_plan.hpp"

namespace railyard::doctor {

/// What EAL will ask of the machine's memory.
struct EalMemory {
  bool huge_pages = false;
  bool needs_mount = false;
  std::string huge_dir{};
  /// Without huge pages, all that EAL will have. With them, what it takes at the start.
  std::size_t bytes = 0;
  std::vector<std::size_t> bytes_by_numa_node{};
};

EalMemory eal_memory_for(std::span<const std::string> arguments, const EalNeeds& needs);
/// Keeps the lcores and the mistakes, but asks for no huge page, device or file.
std::vector<std::string> harmless_eal_arguments(std::span<const std::string> arguments);

}  // namespace railyard::doctor
