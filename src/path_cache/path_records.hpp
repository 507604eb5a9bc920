#pragma once

#include <memory>
#include <string>

#include <railyard/paths.hpp>

#include "base/immovable.hpp"

namespace railyard::path_cache {

/// A node's cache of InfiniBand paths, as its rails see it. Any thread may use it, and a lane may
/// keep it beyond the node's end.
class PathRecords : public Immovable, public std::enable_shared_from_this<PathRecords> {
 public:
  virtual ~PathRecords() = default;

  /// These two are as in `PathCache`.
  virtual Result<PathRecord> find(const Gid& source, const Gid& destination,
                                  std::uint16_t pkey) = 0;
  virtual void report_failure(const PathRecord& path) = 0;
  /// The device says that something about `port`, as in `mlx5_0:1`, or its manager has changed.
  virtual void on_port_event(std::string port) = 0;
};

}  // namespace railyard::path_cache
