#pragma once

#include <cstdint>

namespace railyard::soak {

/// Starts two nodes with settings that `seed` draws. Several threads then use them at random, until
/// the sessions are closed or a node is shut down under them. A broken promise ends the process.
void play_round(std::uint64_t seed);

}  // namespace railyard::soak
