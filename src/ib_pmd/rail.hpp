#pragma once

// The driver for InfiniBand and RoCE. docs/infiniband.md describes it.

#include "path_cache/path_records.hpp"
#include "pmd/rail.hpp"

namespace railyard::ib {

/// What the driver alone needs of its node, in `RailContext::state`.
struct Hooks {
  /// Carries up to 4 KiB to `on_note` for every rail of a `Route::peer`, over discovery. It is lost
  /// if the peer or the connection is.
  Function<void(std::uint64_t peer, Bytes note)> send_note;
  /// Where rails look for a path before they ask the subnet. It may be null.
  path_cache::PathRecords* path_records = nullptr;
};

/// Opens one rail for each port, active or not. A device is named as `mlx5_0`, `mlx5_0:1` or by its
/// network interface.
Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context);

/// Does nothing if the rail is another driver's, or the note another rail's.
void on_note(pmd::Rail& rail, std::uint64_t peer, Bytes note);

}  // namespace railyard::ib
