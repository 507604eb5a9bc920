#pragma once

#include <railyard/worker.hpp>

#include "files/protocol.hpp"

namespace railyard::files {

enum class Phase : std::uint8_t { listing, comparing, sending, syncing };

struct Progress {
  Phase phase = Phase::listing;
  Totals totals{};
  std::uint64_t sent_bytes = 0;  ///< and written
  std::uint64_t kept_bytes = 0;  ///< which the destination had already
  std::uint64_t files = 0;       ///< that are whole
  std::uint64_t left_out = 0;
};

struct Job {
  /// The end that names an export is the peer's.
  Begin source;
  Begin destination;
  /// Runs at least ten times a second. A failure ends the copy.
  Function<Status(const Progress&)> on_progress{};
  Function<void(const Entry&)> on_left_out{};
};

/// Carries out one copy to or from a railyardd, and closes the session if it fails. It blocks, and
/// polls `worker`, which must be the calling thread's.
Result<Progress> copy(const Worker& worker, const Session& session, const Job& job);

}  // namespace railyard::files
