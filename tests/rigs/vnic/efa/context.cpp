#include "efa/context.hpp"

#include <rdma/efa-abi.h>

namespace vnic::efa {
namespace {

constexpr std::uint32_t max_receives = 32768;
constexpr std::uint32_t max_cq_depth = 1 << 20;
constexpr std::uint32_t rdma_write_capability = 1 << 5;  // newer than some systems' efa-abi.h

std::uint32_t capabilities_of(Generation generation) {
  if (generation == Generation::send) {
    return 0;
  }
  return EFA_QUERY_DEVICE_CAPS_RDMA_READ | EFA_QUERY_DEVICE_CAPS_RNR_RETRY |
         EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS | EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID |
         (generation == Generation::write ? rdma_write_capability : 0);
}

/// The driver answers these from what it learnt at the start, without asking the device.
bool is_query(std::uint32_t opcode) {
  return opcode == IB_USER_VERBS_CMD_QUERY_PORT || opcode == IB_USER_VERBS_CMD_QUERY_DEVICE ||
         opcode == (Command::extended | IB_USER_VERBS_EX_CMD_QUERY_DEVICE);
}

void query_port(const Command& command) {
  require(command.request<ib_uverbs_query_port>().port_num == 1);
  ib_uverbs_query_port_resp port{};
  port.state = IBV_PORT_ACTIVE;  // whatever becomes of the link
  port.phys_state = 5;           // link up
  port.max_msg_sz = max_message;
  port.max_mtu = port.active_mtu = IBV_MTU_4096;
  port.gid_tbl_len = port.pkey_tbl_len = 1;
  port.lmc = port.max_vl_num = 1;
  port.active_width = 2;   // 4 lanes
  port.active_speed = 32;  // of 25 Gb/s
  port.link_layer = IBV_LINK_LAYER_UNSPECIFIED;
  command.respond(port);
}

}  // namespace

void EfaContext::execute(const Command& command) {
  if (!is_query(command.opcode())) {
    require_device(command);
  }
  switch (command.opcode()) {
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
      command.respond(attributes());
      break;
    case Command::extended | IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
      query_device(command);
      break;
    case IB_USER_VERBS_CMD_QUERY_PORT:
      query_port(command);
      break;
    case IB_USER_VERBS_CMD_ALLOC_PD:
      alloc_pd(command);
      break;
    case IB_USER_VERBS_CMD_CREATE_CQ:
      create_cq(command);
      break;
    case IB_USER_VERBS_CMD_DESTROY_CQ:
      destroy_cq(command);
      break;
    case IB_USER_VERBS_CMD_CREATE_QP:
      create_qp(command);
      break;
    case IB_USER_VERBS_CMD_MODIFY_QP:
      modify_qp(command);
      break;
    case IB_USER_VERBS_CMD_QUERY_QP:
      query_qp(command);
      break;
    case IB_USER_VERBS_CMD_DESTROY_QP:
      remove<Qp>(command.request<ib_uverbs_destroy_qp>().qp_handle);
      command.respond(ib_uverbs_destroy_qp_resp{});
      break;
    case IB_USER_VERBS_CMD_CREATE_AH:
      create_ah(command);
      break;
    case IB_USER_VERBS_CMD_DESTROY_AH:
      remove<Ah>(command.request<ib_uverbs_destroy_ah>().ah_handle);
      break;
    default:
      Context::execute(command);
  }
}

std::uint32_t EfaContext::supported_rights() const {
  return IBV_ACCESS_LOCAL_WRITE | (generation() >= Generation::read ? IBV_ACCESS_REMOTE_READ : 0) |
         (generation() >= Generation::write ? IBV_ACCESS_REMOTE_WRITE : 0);
}

std::uint32_t EfaContext::max_sends() const {
  return generation() == Generation::send ? 512 : 4096;
}

void EfaContext::describe_context(const Method& method) {
  efa_ibv_alloc_ucontext_resp driver{};
  driver.cmds_supp_udata_mask =
      EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH;
  driver.sub_cqs_per_cq = 1;
  driver.inline_buf_size = max_inline;
  driver.max_llq_size = max_sends() * std::uint32_t{sizeof(SendWqe)};
  driver.min_sq_wr = 16;
  method.output(UVERBS_ATTR_UHW_OUT, driver);
}

ib_uverbs_query_device_resp EfaContext::attributes() const {
  const Hardware& hardware = device().hardware;
  ib_uverbs_query_device_resp device{};
  device.vendor_id = hardware.vendor();
  device.vendor_part_id = hardware.part();
  device.max_mr_size = hardware.max_mr_size;
  device.page_size_cap = 0xffff'f000;
  device.max_qp = max_qps;
  device.max_qp_wr = max_sends();
  device.max_sge = max_send_sges;
  device.max_sge_rd = generation() >= Generation::read ? 1 : 0;
  device.max_cq = 2 * max_qps;
  device.max_cqe = max_cq_depth;
  device.max_mr = hardware.max_mr;
  device.max_pd = max_qps;
  device.max_ah = hardware.max_ah;
  device.max_pkeys = 1;
  device.phys_port_cnt = 1;
  return device;
}

void EfaContext::query_device(const Command& command) const {
  ib_uverbs_ex_query_device_resp core{};
  core.base = attributes();
  core.response_length = static_cast<std::uint32_t>(std::min(sizeof core, command.core_room()));
  efa_ibv_ex_query_device_resp driver{};
  driver.max_sq_wr = max_sends();
  driver.max_rq_wr = max_receives;
  driver.max_sq_sge = max_send_sges;
  driver.max_rq_sge = max_receive_sges;
  driver.max_rdma_size = generation() >= Generation::read ? max_rdma : 0;
  driver.device_caps = capabilities_of(generation());
  command.respond(core, bytes_of(driver));
}

void EfaContext::alloc_pd(const Command& command) {
  ib_uverbs_alloc_pd_resp core{};
  core.pd_handle = add(std::make_shared<EfaPd>());
  efa_ibv_alloc_pd_resp driver{};
  driver.pdn = static_cast<std::uint16_t>(core.pd_handle);
  command.respond(core, bytes_of(driver));
}

void EfaContext::create_cq(const Command& command) {
  const auto request = command.request<ib_uverbs_create_cq>();
  const auto wish = command.driver_request<ib_uverbs_create_cq, efa_ibv_create_cq>();
  const bool with_source = (wish.flags & EFA_CREATE_CQ_WITH_SGID) != 0;
  require(std::has_single_bit(request.cqe) && request.cqe <= max_cq_depth);
  require(request.comp_vector < completion_vectors && wish.num_sub_cqs == 1);
  require(wish.cq_entry_size == sizeof(Cqe) ||
          (wish.cq_entry_size == sizeof(Cqe) / 2 && !with_source));
  trap_calls(request.user_handle);
  const auto cq = std::make_shared<Cq>(
      *this, Cq::Shape{request.user_handle, request.cqe, wish.cq_entry_size, with_source},
      find_channel(request.comp_channel));

  ib_uverbs_create_cq_resp core{};
  core.cq_handle = add(cq, cq->trap.handle());
  core.cqe = request.cqe;
  efa_ibv_create_cq_resp driver{};
  driver.comp_mask = EFA_CREATE_CQ_RESP_DB_OFF;
  driver.q_mmap_key = cq->ring.key();
  driver.q_mmap_size = cq->ring.size();
  driver.cq_idx = static_cast<std::uint16_t>(core.cq_handle);
  driver.db_mmap_key = cq->doorbell.key();
  command.respond(core, bytes_of(driver));
}

void EfaContext::destroy_cq(const Command& command) {
  const auto cq = remove<Cq>(command.request<ib_uverbs_destroy_cq>().cq_handle);
  command.respond(ib_uverbs_destroy_cq_resp{cq->retire_events(), 0});
}

void EfaContext::create_qp(const Command& command) {
  const auto request = command.request<ib_uverbs_create_qp>();
  const auto wish = command.driver_request<ib_uverbs_create_qp, efa_ibv_create_qp>();
  const bool reliable = request.qp_type == IBV_QPT_DRIVER;
  require(reliable ? wish.driver_qp_type == EFA_QP_DRIVER_TYPE_SRD : request.qp_type == IBV_QPT_UD,
          EOPNOTSUPP);
  Qp::Shape shape{.address = request.user_handle,
                  .reliable = reliable,
                  .capacity = {request.max_send_wr, request.max_recv_wr, request.max_send_sge,
                               request.max_recv_sge, request.max_inline_data},
                  .send_slots = wish.sq_ring_size / std::uint32_t{sizeof(SendWqe)},
                  .receive_slots = wish.rq_ring_size / std::uint32_t{sizeof(ReceiveDescriptor)},
                  .pd = find<EfaPd>(request.pd_handle),
                  .send_cq = find<Cq>(request.send_cq_handle),
                  .receive_cq = find<Cq>(request.recv_cq_handle)};
  require(request.max_inline_data <= max_inline && request.max_send_sge <= max_send_sges &&
          request.max_recv_sge <= max_receive_sges);
  require(shape.send_slots == request.max_send_wr && shape.send_slots <= max_sends());
  require(request.max_recv_wr == 0 || shape.receive_slots <= max_receives);
  auto claim = machine().fabric.claims().take(place().device, Resource::qp, max_qps);
  require(claim.has_value(), ENOMEM);
  for (Cq* cq : {shape.send_cq.get(), shape.receive_cq.get()}) {
    cq->trap.cover(*reinterpret_cast<ibv_cq_ex*>(cq->shape.address));
  }
  const auto qp = std::make_shared<Qp>(*this, srd_, std::move(shape), std::move(*claim));

  ib_uverbs_create_qp_resp core{};
  core.qp_handle = add(qp, qp->trap.handle());
  core.qpn = qp->number();
  core.max_send_wr = request.max_send_wr;
  core.max_recv_wr = request.max_recv_wr;
  core.max_send_sge = request.max_send_sge;
  core.max_recv_sge = request.max_recv_sge;
  core.max_inline_data = request.max_inline_data;
  efa_ibv_create_qp_resp driver{};
  driver.rq_mmap_key = qp->receive_ring.key();
  driver.rq_mmap_size = qp->receive_ring.size();
  driver.rq_db_mmap_key = qp->receive_doorbell.key();
  driver.sq_db_mmap_key = qp->send_doorbell.key();
  driver.llq_desc_mmap_key = qp->send_ring.key();
  command.respond(core, bytes_of(driver));
}

void EfaContext::modify_qp(const Command& command) {
  const auto request = command.request<ib_uverbs_modify_qp>();
  const auto qp = find<Qp>(request.qp_handle);
  qp->modify(request);
  qp->trap.cover(*reinterpret_cast<ibv_qp_ex*>(qp->shape.address));
}

void EfaContext::query_qp(const Command& command) const {
  constexpr std::uint32_t known = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY |
                                  IBV_QP_SQ_PSN | IBV_QP_CAP | IBV_QP_RNR_RETRY;
  const auto request = command.request<ib_uverbs_query_qp>();
  require((request.attr_mask & ~known) == 0, EOPNOTSUPP);
  const auto qp = find<Qp>(request.qp_handle);
  const ibv_qp_cap& capacity = qp->shape.capacity;
  ib_uverbs_query_qp_resp core{};
  core.qp_state = core.cur_qp_state = static_cast<std::uint8_t>(qp->state);
  core.qkey = qp->qkey;
  core.sq_psn = qp->sq_psn;
  core.rnr_retry = qp->rnr_retry;
  core.port_num = 1;
  core.max_send_wr = capacity.max_send_wr;
  core.max_recv_wr = capacity.max_recv_wr;
  core.max_send_sge = capacity.max_send_sge;
  core.max_recv_sge = capacity.max_recv_sge;
  core.max_inline_data = capacity.max_inline_data;
  command.respond(core);
}

void EfaContext::create_ah(const Command& command) {
  const auto request = command.request<ib_uverbs_create_ah>();
  const auto peer = Place::of(std::to_array(request.attr.grh.dgid));
  require(request.attr.port_num == 1 && request.attr.is_global != 0 &&
          request.attr.grh.sgid_index == 0 && peer);
  const auto route = route_to(find<EfaPd>(request.pd_handle), *peer);
  ib_uverbs_create_ah_resp core{};
  core.ah_handle = add(std::make_shared<Ah>(route));
  efa_ibv_create_ah_resp driver{};
  driver.efa_address_handle = route->number();
  command.respond(core, bytes_of(driver));
}

std::shared_ptr<Route> EfaContext::route_to(const std::shared_ptr<EfaPd>& pd, Place peer) {
  if (const auto known = pd->routes.find(peer); known != pd->routes.end()) {
    return known->second.lock();
  }
  Counters& counters = device().counters;
  auto claim =
      machine().fabric.claims().take(place().device, Resource::ah, device().hardware.max_ah);
  counters.ahs_refused += claim ? 0 : 1;
  require(claim.has_value(), ENOMEM);
  // Numbers are the lowest free, so all below this one are in use.
  raise_to(counters.ahs_peak, claim->number() + 1);
  auto route = std::make_shared<Route>(srd_, pd, place(), peer, std::move(*claim));
  pd->routes[peer] = route;
  return route;
}

}  // namespace vnic::efa
