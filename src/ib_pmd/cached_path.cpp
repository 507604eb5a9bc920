#include "ib_pmd/cached_path.hpp"

#include "base/errors.hpp"
#include "path_cache/record.hpp"

namespace railyard::ib {

ibv_path_data path_data_of(const PathRecord& record) {
  // The kernel takes exactly these flags, and no subset.
  return {.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
          .reserved = 0,
          .path = path_cache::raw_record(record)};
}

CachedPath::CachedPath(path_cache::PathRecords* records, Fabric fabric, const Settings& settings) {
  // The SA may choose another path for a traffic class, and the cache asks for none.
  if (records != nullptr && fabric == Fabric::infiniband && !settings.tclass) {
    records_ = records->shared_from_this();
  }
}

Result<PathRecord> CachedPath::choose(const Gid& source, const Gid& destination,
                                      std::uint16_t pkey) {
  auto path = records_ ? records_->find(source, destination, pkey) : Error(Errc::no_device);
  if (path) {
    path_ = *path;
  }
  return path;
}

Status CachedPath::hand_over(rdma_cm_id& id) {
  const rdma_ib_addr& ends = id.route.addr.addr.ibaddr;
  const auto path =
      choose(path_cache::gid_from(ends.sgid), path_cache::gid_from(ends.dgid), be16toh(ends.pkey));
  if (!path) {
    return path.error();
  }
  ibv_path_data data = path_data_of(*path);
  if (rdma_set_option(&id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof data) != 0) {
    path_.reset();
    return system_error("give rdma_cm a cached path");
  }
  return {};
}

void CachedPath::report_failure() const {
  if (path_) {
    records_->report_failure(*path_);
  }
}

}  // namespace railyard::ib
