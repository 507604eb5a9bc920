#include "domain.hpp"

#include "address_vector.hpp"
#include "atomics.hpp"
#include "completion_queue.hpp"
#include "counter.hpp"
#include "endpoint.hpp"
#include "memory_region.hpp"

namespace railyard::ofi {

int Domain::open(Fabric& fabric, fi_info* info, fid_domain** result, void* context) {
  const int family = Address::family_of(info->addr_format);
  if (family < 0) {
    return -FI_EINVAL;
  }
  *result = (new Domain(fabric, family == AF_INET6 ? AF_INET6 : AF_INET, context))->handle();
  return 0;
}

Domain::Domain(Fabric& fabric, int address_family, void* context)
    : Object(FI_CLASS_DOMAIN, context), family(address_family), fabric_(fabric) {
  static constinit auto table = table_of<fi_ops_domain>([](fi_ops_domain& ops) {
    ops.av_open = thunk<&AddressVector::open>;
    ops.cq_open = thunk<&CompletionQueue::open>;
    ops.cntr_open = thunk<&Counter::open>;
    ops.endpoint = thunk<&Endpoint::open>;
    ops.query_atomic = [](fid_domain* /*self*/, auto... rest) { return query_atomic(rest...); };
    ops.scalable_ep = unsupported;
    ops.poll_open = unsupported;
    ops.stx_ctx = unsupported;
    ops.srx_ctx = unsupported;
    ops.query_collective = unsupported;
  });
  static constinit auto memory_table = table_of<fi_ops_mr>([](fi_ops_mr& ops) {
    ops.reg = thunk<&MemoryRegion::open_buffer>;
    ops.regv = thunk<&MemoryRegion::open_vector>;
    ops.regattr = thunk<&MemoryRegion::open>;
  });
  handle()->ops = &table;
  handle()->mr = &memory_table;
}

}  // namespace railyard::ofi
