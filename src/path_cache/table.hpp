#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <railyard/paths.hpp>

#include "base/immovable.hpp"

namespace railyard::path_cache {

/// The paths from one port, by destination. Only its counts of use ever change, so any thread may
/// read it.
class PathTable : Immovable {
 public:
  /// The new paths of some destinations. A destination that has gone has none.
  using Changes = std::map<Gid, std::vector<PathRecord>>;

  /// Keeps the first `paths_per_dest` records of each destination. A path that `before` has too
  /// keeps its counts.
  PathTable(std::span<const PathRecord> records, unsigned paths_per_dest,
            const PathTable* before = nullptr);
  [[nodiscard]] std::shared_ptr<const PathTable> with(const Changes& changes,
                                                      unsigned paths_per_dest) const;

  /// The records of one destination are adjacent.
  [[nodiscard]] std::span<const PathRecord> records() const { return records_; }
  [[nodiscard]] std::span<const PathRecord> paths_to(const Gid& destination) const;

  /// Counts a use of the result, which is null if no path fits. `draw` picks a random path, or the
  /// first among those that are used equally.
  const PathRecord* choose(const Gid& destination, std::uint16_t pkey, PathLookup lookup,
                           std::uint32_t draw) const;
  /// Leaves `path` out of as many lookups as its destination has paths.
  void penalize(const PathRecord& path) const;

 private:
  struct Destination {
    Gid gid;
    std::uint32_t first = 0;
    std::uint32_t count = 0;
  };
  /// It lies apart from its record, so that a choice among 16 paths reads two cache lines. The
  /// counts only steer choices, so no order among them matters.
  struct Usage {
    std::atomic<std::uint32_t> uses = 0;
    std::atomic<std::uint16_t> skips_left = 0;
    std::uint16_t partition = 0;
  };

  /// The slot that holds `gid`, or the free one where it belongs.
  [[nodiscard]] std::size_t slot_of(const Gid& gid) const;
  [[nodiscard]] Destination find(const Gid& gid) const;
  Destination& find_or_add(const Gid& gid);
  [[nodiscard]] Usage* usage_of(const PathRecord& path, std::size_t likely_place) const;
  void inherit_counts(const PathTable& before);

  std::vector<Destination> destinations_;
  /// A hash table with open addressing, at most half full. Each slot is an index into
  /// `destinations_` plus one, or zero.
  std::vector<std::uint32_t> slots_;
  std::vector<PathRecord> records_;
  mutable std::vector<Usage> usage_;
};

/// What is known of a port's paths.
struct Contents {
  PathCacheReport::State state = PathCacheReport::State::filling;
  std::string device{};
  std::string problem{};
  /// It is null unless the state is ready or stale.
  std::shared_ptr<const PathTable> table{};

  friend bool operator==(const Contents&, const Contents&) = default;
};

}  // namespace railyard::path_cache
