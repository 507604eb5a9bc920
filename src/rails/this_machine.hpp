#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "rails/machine.hpp"

namespace railyard::topo {

/// Asks hwloc. A machine that hides its hardware has no parts but itself.
Machine read_this_machine();

/// The PCI functions that carry the traffic of an interface or an RDMA device: through a VLAN, a
/// bond or Soft-RoCE, those of the devices below it.
std::vector<PciAddress> pci_functions_of(std::string_view device,
                                         const std::filesystem::path& sysfs = "/sys");

}  // namespace railyard::topo
