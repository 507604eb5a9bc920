#include "base/cpu.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace railyard {
namespace {

bool membarrier(int command) { return ::syscall(SYS_membarrier, command, 0, 0) == 0; }

}  // namespace

bool has_membarrier() {
  static const bool registered = membarrier(MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED) &&
                                 membarrier(MEMBARRIER_CMD_GLOBAL_EXPEDITED);
  return registered;
}

void sleeper_barrier() {
  if (!has_membarrier() || !membarrier(MEMBARRIER_CMD_GLOBAL_EXPEDITED)) {
    full_barrier();
  }
}

}  // namespace railyard
