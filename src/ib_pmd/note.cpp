#include "ib_pmd/note.hpp"

#include "base/errors.hpp"
#include "base/random.hpp"
#include "path_cache/record.hpp"

namespace railyard::ib {
namespace {

constexpr std::uint32_t psn_mask = 0xff'ffff;
// A scout that gives up costs only an attempt, and the next may be on the right fabric.
constexpr std::uint8_t scout_retries = 2;

}  // namespace

Result<PkeyEntry> find_pkey(const LocalEnd& local, const ibv_port_attr& port,
                            std::uint16_t wanted) {
  std::vector<std::uint16_t> table(port.pkey_tbl_len);
  for (int index = 0; std::uint16_t& pkey : table) {
    __be16 entry = 0;
    ibv_query_pkey(local.device->context(), local.port_number, index++, &entry);
    pkey = be16toh(entry);
  }
  if (const auto index = choose_pkey(table, wanted)) {
    return PkeyEntry{*index, table[*index]};
  }
  return fail(Errc::unreachable,
              "{} is not in partition {:#x}; set pkey to one that both ports have", local.name(),
              path_cache::partition_of(wanted));
}

Note Note::reply() const {
  Note back = *this;
  back.kind = Kind::answer;
  std::swap(back.to, back.from);
  std::swap(back.slid, back.dlid);
  back.answers = tag;
  return back;
}

void Note::send(pmd::RailContext& context, std::uint64_t node, Bytes message) const {
  context.state<Hooks>().send_note(node, Encoder().put(*this).append(message).bytes());
}

void Note::describe(const LocalEnd& local, const QueuePair& own) {
  gid = local.metadata.gid;
  pair = own.get()->qp_num;
  psn = random_value<std::uint32_t>() & psn_mask;
  mtu = std::min<std::uint8_t>(mtu, local.mtu());
  reads_served = ReadDepths::of(*local.device).responder;
}

ibv_ah_attr Note::way_to(const Gid& destination, const LocalEnd& local,
                         const ibv_port_attr& port) const {
  const bool global = local.address.fabric != Fabric::infiniband || hop_limit > 1 ||
                      (port.flags & IBV_QPF_GRH_REQUIRED) != 0;
  return {.grh = {.dgid = path_cache::raw_gid(destination),
                  .flow_label = 0,
                  .sgid_index = local.address.gid_index,
                  .hop_limit = hop_limit,
                  .traffic_class = traffic_class},
          .dlid = dlid,
          .sl = sl,
          .src_path_bits = static_cast<std::uint8_t>(slid & ((1U << port.lmc) - 1)),
          .static_rate = rate,
          .is_global = static_cast<std::uint8_t>(global),
          .port_num = local.port_number};
}

Status Note::connect(const LocalEnd& local, const QueuePair& own_pair, const Note& own) const {
  const auto port = local.device->port(local.port_number);
  const auto partition = port ? find_pkey(local, *port, own.pkey) : port.error();
  if (!partition) {
    return partition.error();
  }
  if (mtu < IBV_MTU_256 || mtu > IBV_MTU_4096 || (tag & token_flags) != 0) {
    return Error(Errc::protocol, "the peer's description of its queue pair is malformed");
  }
  const auto source = [&](ibv_qp_attr& attributes) -> Result<int> {
    if (attributes.qp_state == IBV_QPS_INIT) {
      attributes.pkey_index = partition->index;
      attributes.port_num = local.port_number;
      return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    }
    if (attributes.qp_state == IBV_QPS_RTS) {
      attributes.sq_psn = own.psn;
      attributes.max_rd_atomic = reads_served;
      return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
             IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
    }
    attributes.ah_attr = own.way_to(gid, local, *port);
    attributes.path_mtu = static_cast<ibv_mtu>(own.mtu);
    attributes.dest_qp_num = pair;
    attributes.rq_psn = psn & psn_mask;
    attributes.max_dest_rd_atomic = own.reads_served;
    return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  };
  const auto ready =
      bring_up(local, own_pair,
               {.peer_mtu = static_cast<ibv_mtu>(mtu),
                .lane_index = own.lane_index,
                .most_retries = own.kind == Kind::scout ? scout_retries : Terms().most_retries},
               source);
  return ready ? Status() : ready.error();
}

}  // namespace railyard::ib
