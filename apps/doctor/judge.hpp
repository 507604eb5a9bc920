#pragma once

// The checks: pure functions from facts to findings. docs/doctor.md describes each.

#include <span>
#include <vector>

#include "doctor/facts.hpp"
#include "doctor/finding.hpp"
#include "doctor/matrix.hpp"

namespace railyard::doctor {

/// Every check of this machine gives at least one finding.
std::vector<Finding> judge(const Facts& facts);
std::vector<Finding> judge(const Matrix& matrix);

Findings check_config(const Facts& facts);
Findings check_key(const Facts& facts);
Findings check_encryption(const Facts& facts);
Findings check_node(const Facts& facts);
Findings check_lcores(const Facts& facts);

Findings check_eal_memory(const Facts& facts);
Findings check_huge_pages(const Facts& facts);
Findings check_locked_memory(const Facts& facts);
Findings check_attach(const Facts& facts);

Findings check_devices(const Facts& facts);
Findings check_ports(const Facts& facts);
Findings check_shared_subnet(const Facts& facts);
Findings check_subnet_manager(const Facts& facts);
Findings check_gids(const Facts& facts);
Findings check_mtu(const Facts& facts);

Findings check_gpudirect(const Facts& facts);

/// Whether a node with these nets has shared memory, and cross-memory attach on it.
bool uses_attach(std::span<const RailSpec> nets);

}  // namespace railyard::doctor
