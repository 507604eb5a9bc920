#pragma once

#include <memory>
#include <optional>

#include <rdma/rdma_cma.h>

#include "ib_pmd/settings.hpp"
#include "ib_pmd/wire.hpp"
#include "pmd/path_records.hpp"

namespace railyard::ib {

/// A record as `RDMA_OPTION_IB_PATH` takes it.
ibv_path_data path_data_of(const PathRecord& record);

/// One connection's use of the path cache.
class CachedPath {
 public:
  /// `records` may be null.
  CachedPath(pmd::PathRecords* records, Fabric fabric, const Settings& settings);

  /// How often to ask again while the cache is filling.
  static constexpr Duration poll_interval = std::chrono::milliseconds(10);

  /// `try_again()` while the cache is filling.
  Result<PathRecord> choose(const Gid& source, const Gid& destination, std::uint16_t pkey);
  /// Chooses a path to the address that `id` has resolved, and gives it to rdma_cm, which then
  /// reports the route as resolved. `try_again()` while the cache is filling. After any other
  /// error, resolve the route in the ordinary way.
  Status hand_over(rdma_cm_id& id);
  /// The peer has not answered on it. From any thread; it does nothing if there was no hand-over.
  void report_failure() const;

 private:
  std::shared_ptr<pmd::PathRecords> records_;
  std::optional<PathRecord> path_;
};

}  // namespace railyard::ib
