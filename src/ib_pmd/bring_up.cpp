#include "ib_pmd/bring_up.hpp"

#include <algorithm>

#include "base/errors.hpp"

namespace railyard::ib {
namespace {

void apply_path_settings(const LocalEnd& local, ibv_mtu peer_mtu, ibv_qp_attr& attributes) {
  const Settings& settings = local.settings;
  ibv_ah_attr& path = attributes.ah_attr;
  attributes.path_mtu = std::min({attributes.path_mtu, settings.mtu, peer_mtu});
  path.sl = settings.sl.value_or(path.sl);
  path.grh.traffic_class = settings.tclass.value_or(path.grh.traffic_class);
  if (local.address.fabric != Fabric::infiniband) {
    path.grh.sgid_index = local.address.gid_index;
  }
}

}  // namespace

Result<ReadDepths> bring_up(const LocalEnd& local, const QueuePair& pair, ibv_mtu peer_mtu,
                            const AttributeSource& source) {
  ReadDepths depths = ReadDepths::of(*local.device);
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr attributes{};
    attributes.qp_state = state;
    // The source gives RC's attributes. The kernel drops those that do not apply to an end of XRC.
    const auto mask = source(attributes);
    if (!mask) {
      return mask.error();
    }
    if (state == IBV_QPS_INIT) {
      attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    } else if (state == IBV_QPS_RTR) {
      apply_path_settings(local, peer_mtu, attributes);
      attributes.min_rnr_timer = local.settings.rnr_timer;
      depths.responder = std::min(depths.responder, attributes.max_dest_rd_atomic);
      attributes.max_dest_rd_atomic = depths.responder;
    } else {
      attributes.timeout = local.settings.timeout;
      attributes.retry_cnt = local.settings.retry_count;
      attributes.rnr_retry = retry_for_ever;
      depths.initiator = std::min(depths.initiator, attributes.max_rd_atomic);
      attributes.max_rd_atomic = depths.initiator;
    }
    if (const int error = ibv_modify_qp(pair.get(), &attributes, *mask); error != 0) {
      return system_error("connect a queue pair on " + local.name(), error);
    }
  }
  return depths;
}

}  // namespace railyard::ib
