#pragma once

#include <rdma/fi_endpoint.h>

namespace railyard::ofi {

/// Gives an endpoint its tables of data transfers, which turn libfabric's many forms of each call
/// into the one request that `Endpoint::post` takes.
void add_operations(fid_ep& endpoint);

}  // namespace railyard::ofi
