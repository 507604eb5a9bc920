#pragma once

#include "efa_pmd/nic.hpp"

namespace railyard::efa {

/// Whether the device serves an RDMA read that names a queue pair by its number and a wrong qkey.
/// Numbers are reused, so a fence holds only if it does not; and nothing documents that. This tries
/// it on the device itself, which takes a round trip. False if it cannot be tried.
bool ignores_qkeys(const std::shared_ptr<const Nic>& nic);

}  // namespace railyard::efa
