#pragma once

#include <rdma/fi_eq.h>

#include "provider.hpp"

namespace railyard::ofi {

/// Applications open one by habit. It stays empty, since endpoints have no connections to report
/// and every control call is synchronous.
class EventQueue : public Object<EventQueue, fid_eq> {
 public:
  static int open(Fabric& fabric, fi_eq_attr* attributes, fid_eq** result, void* context);

 private:
  EventQueue(Fabric& fabric, void* context);

  Use<Fabric> fabric_;
};

}  // namespace railyard::ofi
