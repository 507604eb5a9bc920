#include "ib_pmd/bring_up.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/random.hpp"
#include "ib_pmd/mlx5/library.hpp"

namespace railyard::ib {
namespace {

/// RoCE v2 makes its UDP source port, which switches hash, from a flow label's low 14 bits. Labels
/// are random but for the lane's index, and never 0, which leaves the choice to the kernel.
std::uint32_t flow_label_for(unsigned lane_index) {
  constexpr std::uint32_t top_bit = 1U << 13U;
  const auto drawn = random_value<std::uint32_t>() % top_bit;
  return top_bit + drawn - drawn % pmd::max_lanes_per_pair + lane_index;
}

void apply_path_settings(const LocalEnd& local, const Terms& terms, ibv_qp_attr& attributes) {
  const Settings& settings = local.settings;
  ibv_ah_attr& path = attributes.ah_attr;
  // On RoCE the kernel gives both ends the MTU of the one that asked, whatever the other's port
  // has.
  attributes.path_mtu = std::min({attributes.path_mtu, local.mtu(), terms.peer_mtu});
  path.sl = settings.sl.value_or(path.sl);
  path.grh.traffic_class = settings.tclass.value_or(path.grh.traffic_class);
  if (local.address.fabric != Fabric::infiniband) {
    path.grh.sgid_index = local.address.gid_index;
    path.grh.flow_label = flow_label_for(terms.lane_index);
  }
}

/// Left to its hash, a bond could put all of a session's lanes on one member. A device that refuses
/// this still has the hash.
void choose_member(const LocalEnd& local, const QueuePair& pair, unsigned turn) {
  if (local.link.members > 1 && mlx5::is_mlx5(*local.device)) {
    mlx5::library().modify_qp_lag_port(pair.get(),
                                       static_cast<std::uint8_t>(1 + turn % local.link.members));
  }
}

}  // namespace

Result<ReadDepths> bring_up(const LocalEnd& local, const QueuePair& pair, const Terms& terms,
                            const AttributeSource& source) {
  ReadDepths depths = ReadDepths::of(*local.device);
  unsigned first_member = 0;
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
      apply_path_settings(local, terms, attributes);
      first_member = std::span(attributes.ah_attr.grh.dgid.raw).back();  // It differs by peer.
      attributes.min_rnr_timer = local.settings.rnr_timer;
      depths.responder = std::min(depths.responder, attributes.max_dest_rd_atomic);
      attributes.max_dest_rd_atomic = depths.responder;
    } else {
      attributes.timeout = local.settings.timeout;
      attributes.retry_cnt = std::min(local.settings.retry_count, terms.most_retries);
      attributes.rnr_retry = retry_for_ever;
      depths.initiator = std::min(depths.initiator, attributes.max_rd_atomic);
      attributes.max_rd_atomic = depths.initiator;
    }
    if (const int error = ibv_modify_qp(pair.get(), &attributes, *mask); error != 0) {
      return system_error("connect a queue pair on " + local.name(), error);
    }
  }
  choose_member(local, pair, first_member + terms.lane_index);
  return depths;
}

}  // namespace railyard::ib
