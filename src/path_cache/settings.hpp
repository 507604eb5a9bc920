#pragma once

#include <sys/types.h>

#include <optional>

#include <railyard/paths.hpp>

namespace railyard::path_cache {

/// docs/configuration.md explains each setting.
struct CacheSettings {
  unsigned paths_per_dest = 0;
  PathLookup lookup = PathLookup::least_used;
  Duration refresh{};
  Duration renewal{};
  Duration retry_min{};
  Duration retry_max{};
  bool share = false;
  std::optional<uid_t> trusted_user{};
};

}  // namespace railyard::path_cache
