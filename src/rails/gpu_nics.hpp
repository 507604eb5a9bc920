#pragma once

// Which NICs each GPU uses: the rule, and the setting that overrides it.

#include <string>
#include <string_view>
#include <vector>

#include <railyard/result.hpp>

#include "rails/machine.hpp"

namespace railyard {

/// The operator's choices. A GPU that is not named follows the rule.
struct GpuNics {
  struct Choice {
    std::string gpu;                ///< a PCI address, or an index in the order of those
    std::vector<std::string> nics;  ///< PCI addresses or device names
  };
  std::vector<Choice> choices;
};

/// Reads `GPU=NIC+NIC,GPU=NIC`.
Result<GpuNics> parse_gpu_nics(std::string_view text);

namespace topo {

/// For each GPU, in the machine's order, its share of the nearest NICs of the best kind.
std::vector<std::vector<PartId>> assign_nics(const Machine& machine);

}  // namespace topo
}  // namespace railyard
