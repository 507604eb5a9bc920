#pragma once

namespace railyard::verbs {

/// Keeps libibverbs from guarding registered pages against `fork` where the kernel does that
/// itself. Call it before EAL starts: DPDK's mlx4 plug-in turns the guard on as it loads, in a mode
/// that reads /proc/self/smaps for every registration, and so walks the process's page tables.
void decline_needless_fork_safety();

}  // namespace railyard::verbs
