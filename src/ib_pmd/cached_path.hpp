#pragma once

#include <memory>
#include <optional>

#include <rdma/rdma_cma.h>

#include "ib_pmd/settings.hpp"
#include "ib_pmd/wire.hpp"
#include "path_cache/path_records.hpp"

namespace railyard::ib {

/// Converts a record to the form that `RDMA_OPTION_IB_PATH` takes.
ibv_path_data path_data_of(const PathRecord& record);

/// One connection's use of the path cache.
class CachedPath {
 public:
  /// `records` may be null.
  CachedPath(path_cache::PathRecords* records, Fabric fabric, const Settings& settings);

  /// How often to ask again while the cache is filling.
  static constexpr Duration poll_interval = std::chrono::milliseconds(10);

  /// Fails with `try_again()` while the cache is filling.
  Result<PathRecord> choose(const Gid& source, const Gid& destination, std::uint16_t pkey);
  /// Chooses a path to the address that `id` has resolved, and gives it to rdma_cm, which then
  /// reports the route as resolved. Fails with `try_again()` while the cache is filling. After any
  /// other error, resolve the route in the ordinary way.
  Status hand_over(rdma_cm_id& id);
  /// Tells the cache that the peer has not answered on the chosen path, if there is one. Any thread
  /// may call it.
  void report_failure() const;

 private:
  std::shared_ptr<path_cache::PathRecords> records_;
  std::optional<PathRecord> path_;
};

}  // namespace railyard::ib
