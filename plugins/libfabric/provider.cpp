// What libfabric finds when it loads the provider.

#include "provider.hpp"

#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

#include "domain.hpp"
#include "event_queue.hpp"
#include "info.hpp"

namespace railyard::ofi {
namespace {

fi_provider& provider() {
  static fi_provider self{
      .version = FI_VERSION(1, 0),
      // libfabric skips a provider that is older than the caller asks for. This one uses only those
      // fields of each structure that version 1.17 has, so it suits every later one.
      .fi_version = ::fi_version(),
      .context = {},
      .name = provider_name,
      .getinfo = [](auto... arguments) { return guarded([&] { return get_info(arguments...); }); },
      .fabric =
          [](fi_fabric_attr* /*attributes*/, fid_fabric** fabric, void* context) {
            return guarded([&] {
              *fabric = (new Fabric(context))->handle();
              return 0;
            });
          },
      .cleanup = [] {}};
  return self;
}

}  // namespace

bool logs_info() { return fi_log_enabled(&provider(), FI_LOG_INFO, FI_LOG_EP_CTRL) != 0; }

void log_info(const std::string& line) {
  FI_INFO(&provider(), FI_LOG_EP_CTRL, "%s\n", line.c_str());
}

Fabric::Fabric(void* context) : Object(FI_CLASS_FABRIC, context) {
  static constinit auto table = table_of<fi_ops_fabric>([](fi_ops_fabric& ops) {
    ops.domain = thunk<&Domain::open>;
    ops.eq_open = thunk<&EventQueue::open>;
    ops.passive_ep = unsupported;
    ops.wait_open = unsupported;
    ops.trywait = unsupported;
  });
  handle()->ops = &table;
}

}  // namespace railyard::ofi

extern "C" __attribute__((visibility("default"))) fi_provider* fi_prov_ini() {
  return &railyard::ofi::provider();
}
