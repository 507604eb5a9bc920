#pragma once

#include "perf/protocol.hpp"

namespace railyard::perf {

/// Measures for `asker` from within the worker's polls, answers with the row, and closes `session`,
/// whose user data must be a client's side. It stops early if the asker goes away.
void run_errand(const Request& request, Session session, Session asker, Responder responder);

}  // namespace railyard::perf
