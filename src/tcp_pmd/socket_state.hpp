#pragma once

// What the kernel knows of whether a connection's bytes get through.

#include "base/fd.hpp"

namespace railyard::tcp {

/// Whether two retransmissions or window probes in a row have gone unanswered. A peer that merely
/// does not read still answers both.
bool retransmissions_go_unanswered(const Fd& socket);

/// How much of what was written has yet to reach the peer's kernel.
int unacknowledged_bytes(const Fd& socket);

/// Keeps the kernel from sending a socket's backlog for minutes after it is closed. Those bytes
/// have been replayed elsewhere by the time a cut rail returns, and would only clog it.
void limit_lingering(const Fd& socket);

}  // namespace railyard::tcp
