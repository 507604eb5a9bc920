#pragma once

#include <memory>
#include <string_view>

#include "pmd/rail.hpp"
#include "verbs/device.hpp"

namespace railyard::verbs {

/// The error for a call that pins about `size` bytes and failed with errno `number`. If the
/// locked-memory limit explains it, it says so; if not, it has the code `otherwise`.
Error pinning_error(const Device& device, std::string_view action, std::size_t size, int number,
                    Errc otherwise);

/// Registers memory. The device may write it, unless it is mapped read-only and `rights` allow
/// that.
Result<MemoryRegion> pin(const Device& device, MutableBytes memory, Rights rights,
                         const DmaBuf* exported = nullptr);

std::shared_ptr<pmd::Registrar> make_registrar(std::shared_ptr<Device> device);

}  // namespace railyard::verbs
