#include "verbs/fork_safety.hpp"

#include <cstdlib>

#include <infiniband/verbs.h>

/// libibverbs exports this, and declares it only to its providers.
extern "C" int ibv_dontfork_range(void* base, std::size_t size);

namespace railyard::verbs {

void decline_needless_fork_safety() {
  const bool asked_for =
      std::getenv("RDMAV_FORK_SAFE") != nullptr || std::getenv("IBV_FORK_SAFE") != nullptr;
  if (!asked_for && ibv_is_fork_initialized() == IBV_FORK_UNNEEDED) {
    ibv_dontfork_range(nullptr, 0);  // As after any registration, `ibv_fork_init` is now too late.
  }
}

}  // namespace railyard::verbs
