#pragma once

// The processes that `mpirun` or `srun` starts. All serve, and rank 0 also runs the pattern.

#include <span>
#include <string>

#include <railyard/config.hpp>
#include <railyard/worker.hpp>

#include "base/nid.hpp"

namespace railyard::perf {

inline constexpr std::uint16_t default_rendezvous_port = default_port + 1;

struct Job {
  std::uint32_t rank = 0;
  std::uint32_t size = 0;
  Endpoint rendezvous;  ///< where rank 0 listens
  Duration join_timeout{};

  /// Takes the rank and the size from the launcher's variables.
  static Result<Job> from_environment(Endpoint rendezvous, Duration join_timeout);
};

/// Gets the ranks' addresses, with an empty one for each that did not join.
using RunPattern = Function<Status(const Worker&, std::span<const std::string>)>;

/// Runs this rank's node until rank 0 has run the pattern.
Status run_job(const Job& job, Config config, const RunPattern& run_tests);

}  // namespace railyard::perf
