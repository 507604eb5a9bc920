#pragma once

#include <infiniband/efadv.h>

#include "base/dynamic_library.hpp"

namespace railyard::efa {

/// A provider works only with the libibverbs of its own release, so it is not linked. Before
/// libibverbs lists an EFA it has loaded the right one, and that copy is found here.
struct Library final : DynamicLibrary {
  Library() : DynamicLibrary("libefa.so.1", "ibverbs-providers") {}

  decltype(&efadv_query_device) query_device = find("efadv_query_device", "EFA_1.1");
  decltype(&efadv_create_qp_ex) create_qp_ex = find("efadv_create_qp_ex", "EFA_1.1");
};

inline const Library& library() {
  static const Library loaded;
  return loaded;
}

}  // namespace railyard::efa
