#pragma once

#include "perf/protocol.hpp"

namespace railyard::perf {

/// Measures for `controller` from within the worker's polls, answers with the row, and closes
/// `session`, whose user data must be a client's side. It stops early if the controller goes away.
void run_remote_client(const Request& request, Session session, Session controller,
                       Responder responder);

}  // namespace railyard::perf
