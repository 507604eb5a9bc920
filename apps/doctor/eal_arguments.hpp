#pragma once

#include <span>
#include <string>
#include <vector>

namespace railyard::doctor {

/// What EAL arguments ask of the machine's memory.
struct EalMemory {
  bool huge_pages = false;
  bool needs_mount = false;
  std::string huge_dir{};
  /// Without huge pages, all that EAL will have. With them, what it takes at the start.
  std::size_t bytes = 0;
  std::vector<std::size_t> bytes_by_numa_node{};
};

struct EalArguments {
  EalMemory memory;
  /// The same lcores and the same mistakes, but no huge page, device or file.
  std::vector<std::string> harmless;
};

EalArguments read_eal_arguments(std::span<const std::string> arguments);

}  // namespace railyard::doctor
