#pragma once

#include "lcore/eal_arguments.hpp"

namespace railyard {

inline constexpr std::string_view shared_file_prefix = "railyard";

/// What a node's other settings ask of EAL.
struct EalNeeds {
  /// Only a prefix other than the shared one gets a telemetry socket.
  std::string file_prefix{shared_file_prefix};
  unsigned workers = 1;
  /// The DPDK ports that are to be rails. An empty name stands for EAL's only port.
  std::vector<std::string> ports{};
};

/// The user's EAL arguments, and Railyard's defaults for whatever they do not speak of. The
/// defaults need no privilege, huge page or file, and probe no device.
struct EalPlan {
  EalPlan(EalArguments given, const EalNeeds& needs);

  [[nodiscard]] bool uses_huge_pages() const { return !huge_pages_for.empty(); }
  /// Refuses what would make EAL abort, or use up the machine's memory. An lcore must have one of
  /// the `permitted` CPUs.
  [[nodiscard]] Status check(const CpuSet& permitted) const;
  /// It does not begin with the program's name.
  [[nodiscard]] std::vector<std::string> command_line() const;

  EalArguments arguments;
  std::string file_prefix;
  bool probes_nics = false;
  /// The argument or the port that calls for huge pages, if any does.
  std::string huge_pages_for;
  /// The size of EAL's heap on ordinary pages. With huge pages, it is what `-m` gives, or 0.
  std::size_t heap_size = 0;
};

}  // namespace railyard
