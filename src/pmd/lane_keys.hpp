#pragma once

#include "base/crypto.hpp"

namespace railyard::pmd {

/// The secrets with which one end encrypts a lane, if its driver can. The other end has them the
/// other way round. No second lane may be built with them, since it would repeat the nonces.
struct LaneKeys {
  Digest send{};
  Digest receive{};
};

}  // namespace railyard::pmd
