#pragma once

// What the kernel knows of whether a connection's bytes get through.

#include "base/fd.hpp"

namespace railyard::tcp {

/// Two retransmissions or window probes in a row have gone unanswered. A peer that merely does not
/// read answers both.
bool retries_in_vain(const Fd& socket);

/// For a socket about to be closed, whose backlog the kernel would go on sending for minutes. Those
/// bytes have been replayed elsewhere by the time a cut rail returns, and would only clog it.
void limit_afterlife(const Fd& socket);

}  // namespace railyard::tcp
