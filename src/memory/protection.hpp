#pragma once

#include <railyard/memory.hpp>

namespace railyard {

/// What this process itself may do with all of these bytes of host memory, without a fault:
/// `read_write`, `read` or `none`. Without /proc nothing is known, and they pass for writable.
Result<Rights> protection_of(Bytes bytes);

}  // namespace railyard
