#pragma once

// The cache of InfiniBand path records. docs/path-cache.md describes it.

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

namespace railyard {

/// An InfiniBand port's global address, in network order.
struct RAILYARD_API Gid {
  std::array<std::uint8_t, 16> bytes{};

  /// Reads a GID that is written as an IPv6 address, such as `fe80::2:c903:1:2345`.
  static Result<Gid> parse(std::string_view text);
  [[nodiscard]] std::string to_string() const;

  friend bool operator==(const Gid&, const Gid&) = default;
  friend std::strong_ordering operator<=>(const Gid&, const Gid&) = default;
};

/// One reversible path, as the subnet administrator (SA) describes it. Numbers are in host order.
struct PathRecord {
  Gid sgid{};
  Gid dgid{};
  std::uint32_t flow_label = 0;
  std::uint16_t slid = 0;
  std::uint16_t dlid = 0;
  std::uint16_t pkey = 0;
  std::uint16_t qos_class = 0;
  std::uint16_t mtu = 0;  ///< in bytes
  std::uint8_t sl = 0;
  std::uint8_t rate = 0;      ///< as `ibv_rate`
  std::uint8_t lifetime = 0;  ///< 4.096 us times two to this power
  std::uint8_t hop_limit = 0;
  std::uint8_t traffic_class = 0;
  std::uint8_t preference = 0;  ///< lower is better

  friend bool operator==(const PathRecord&, const PathRecord&) = default;
};

/// Stands for every partition in a lookup.
inline constexpr std::uint16_t any_pkey = 0;
inline constexpr unsigned max_paths_per_dest = 127;

/// How one of a destination's paths is chosen.
enum class PathLookup : std::uint8_t { least_used, random };

/// A node's cache. Any thread may use it, and no call waits or takes a lock.
///
/// `source` is the GID of a port of this host. The first call that names it has its table fetched,
/// and calls give `try_again()` until that has come or failed. No event follows.
class RAILYARD_API PathCache {
 public:
  /// Chooses a path, and counts that as a use. The membership bit of `pkey` is ignored. A miss is
  /// `Errc::unreachable`, and sends no query.
  Result<PathRecord> find(const Gid& source, const Gid& destination,
                          std::uint16_t pkey = any_pkey) const;
  /// Visits a destination's paths, all from one version of the table. Having none is a miss.
  Status for_each(const Gid& source, const Gid& destination,
                  const Function<void(const PathRecord&)>& visit) const;
  /// Keeps a path whose connection failed out of the next lookups, and has the SA asked again.
  void report_failure(const PathRecord& path) const;

 private:
  friend detail::Access;
  explicit PathCache(detail::Reference core) noexcept : core_(std::move(core)) {}

  detail::Reference core_;
};

/// What `control_path_cache` is to do before it reports.
struct PathCacheRequest {
  bool refresh = false;
  std::optional<PathLookup> lookup{};
  /// Changing this also refreshes the cache, and 0 turns the cache off.
  std::optional<unsigned> paths_per_dest{};
  bool with_records = true;
  detail::Reserved<4> reserved{};
};

struct PathCacheReport {
  /// The values travel to other processes: new ones go at the end.
  enum class State : std::uint8_t {
    idle,     ///< its table is not needed yet
    filling,  ///< its first table is on its way
    ready,
    stale,  ///< it keeps its table, but the last query failed
    down,
    failed,  ///< it has no table; `problem` says why
  };

  struct Port {
    std::string device{};  ///< as in `mlx5_0:1`
    Gid gid{};
    State state = State::idle;
    std::string problem{};
    bool borrowed = false;    ///< the table is that of another node of this host
    bool subscribed = false;  ///< the SA tells this node of ports that come and go
    bool refreshing = false;
    std::uint64_t hits = 0;
    std::uint64_t misses = 0;
    std::uint64_t queries = 0;        ///< for paths, by this node
    std::uint64_t table_queries = 0;  ///< those of them that asked for the whole table
    std::vector<PathRecord> paths{};
    detail::Extension<7> extension{};
  };

  PathLookup lookup = PathLookup::least_used;
  unsigned paths_per_dest = 0;
  std::vector<Port> ports{};
  detail::Extension<7> extension{};
};

RAILYARD_API std::string_view to_string(PathLookup lookup);
RAILYARD_API std::string_view to_string(PathCacheReport::State state);

/// Asks the node of this name, which must run on this host as this user. It does not wait for a
/// refresh to end.
RAILYARD_API Result<PathCacheReport> control_path_cache(std::string_view name,
                                                        const PathCacheRequest& request = {});

}  // namespace railyard
