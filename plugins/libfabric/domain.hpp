#pragma once

#include <unordered_map>

#include <rdma/fi_domain.h>

#include "progress.hpp"
#include "provider.hpp"

namespace railyard::ofi {

class Endpoint;
class MemoryRegion;

/// What endpoints, queues and regions share. `progress` is the lock on all of them.
class Domain : public Object<Domain, fid_domain> {
 public:
  static int open(Fabric& fabric, fi_info* info, fid_domain** result, void* context);

  /// `AF_INET` or `AF_INET6`, as all of the domain's addresses are.
  const int family;
  Progress progress;
  std::vector<Endpoint*> endpoints;                          ///< that are enabled
  std::unordered_map<std::uint64_t, MemoryRegion*> regions;  ///< by key

 private:
  Domain(Fabric& fabric, int address_family, void* context);

  Use<Fabric> fabric_;
};

/// Whether a queue or a counter can be waited for in this way. None has a descriptor.
inline bool can_wait_by(fi_wait_obj way) {
  return way == FI_WAIT_NONE || way == FI_WAIT_UNSPEC || way == FI_WAIT_YIELD;
}

}  // namespace railyard::ofi
