#pragma once

// The process's limit on open descriptors.

#include <cstddef>

#include <railyard/result.hpp>

namespace railyard {

std::size_t descriptor_limit();
/// Only Railyard's own programs call this, since an application may rely on `select`, which takes
/// only low numbers.
void raise_descriptor_limit();
/// Fails with `peer_limit` once the last few are in use. Those are kept for refusals, and for the
/// lanes of sessions that are open already.
Status check_spare_descriptors();

}  // namespace railyard
