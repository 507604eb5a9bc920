#include "tests/endpoint.hpp"

#include <system_error>

namespace vnic::test {
namespace {

constexpr std::uint32_t rdma_write_ability = 1 << 3;  // rdma-core 46 and later report it

void succeed(int error, const char* what) {
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), what);
  }
}

template <class T>
Owned<T> own(T* object, const char* what) {
  succeed(object ? 0 : errno, what);
  return Owned<T>(object);
}

Owned<ibv_context> open_device(int number) {
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(nullptr),
                                                                  ibv_free_device_list);
  for (ibv_device** device = list.get(); device && *device; ++device) {
    if ((*device)->name == "efa_" + std::to_string(number)) {
      return own(ibv_open_device(*device), "ibv_open_device");
    }
  }
  throw std::runtime_error("there is no such device; run this under tools/vnic");
}

}  // namespace

void wait_until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error("waited in vain");
    }
  }
}

Endpoint::Endpoint(const Setup& wanted)
    : setup(wanted), memory(setup.memory), context(open_device(setup.device)) {
  for (std::size_t i = 0; i < memory.size(); ++i) {
    memory[i] = pattern(i);
  }
  succeed(efadv_query_device(context.get(), &abilities, sizeof abilities), "efadv_query_device");
  unsigned rights = IBV_ACCESS_LOCAL_WRITE;
  efadv_cq_init_attr efa_cq{};
  if ((abilities.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ) != 0) {
    operations |= IBV_QP_EX_WITH_RDMA_READ;
    rights |= IBV_ACCESS_REMOTE_READ;
    channel = own(ibv_create_comp_channel(context.get()), "ibv_create_comp_channel");
    efa_cq.wc_flags = EFADV_WC_EX_WITH_SGID;
  }
  if ((abilities.device_caps & rdma_write_ability) != 0) {
    operations |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    rights |= IBV_ACCESS_REMOTE_WRITE;
  }
  pd = own(ibv_alloc_pd(context.get()), "ibv_alloc_pd");
  mr = own(ibv_reg_mr(pd.get(), memory.data(), memory.size(), rights), "ibv_reg_mr");
  ibv_cq_init_attr_ex shape{};
  shape.cqe = setup.cq_depth;
  shape.channel = channel.get();
  shape.wc_flags = IBV_WC_STANDARD_FLAGS;
  cq = own(efadv_create_cq(context.get(), &shape, &efa_cq, sizeof efa_cq), "efadv_create_cq");
  create_qp();
}

void Endpoint::create_qp() {
  ibv_qp_init_attr_ex shape{};
  shape.send_cq = shape.recv_cq = ibv_cq_ex_to_cq(cq.get());
  shape.cap = {setup.depth, setup.depth, 2, 2, abilities.inline_buf_size};
  shape.qp_type = IBV_QPT_DRIVER;
  shape.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  shape.pd = pd.get();
  shape.send_ops_flags = operations;
  efadv_qp_init_attr srd{};
  qp = own(efadv_create_qp_ex(context.get(), &shape, &srd, sizeof srd), "efadv_create_qp_ex");
  if (!setup.ready) {
    return;
  }
  ibv_qp_attr attributes{};
  attributes.qkey = usual_qkey;
  attributes.port_num = 1;
  attributes.rnr_retry = setup.rnr_retry.value_or(0);
  attributes.qp_state = IBV_QPS_INIT;
  succeed(modify(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY), "INIT");
  attributes.qp_state = IBV_QPS_RTR;
  succeed(modify(attributes, 0), "RTR");
  attributes.qp_state = IBV_QPS_RTS;
  succeed(modify(attributes, IBV_QP_SQ_PSN | (setup.rnr_retry ? IBV_QP_RNR_RETRY : 0)), "RTS");
}

int Endpoint::modify(ibv_qp_attr attributes, int mask) const {
  return ibv_modify_qp(qp.get(), &attributes, IBV_QP_STATE | mask);
}

ibv_qp_state Endpoint::state() const {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr shape{};
  succeed(ibv_query_qp(qp.get(), &attributes, IBV_QP_STATE, &shape), "ibv_query_qp");
  return attributes.qp_state;
}

Address Endpoint::address() const {
  Address own{{}, qp->qp_num, usual_qkey, mr->rkey, part(0, 0).addr};
  succeed(ibv_query_gid(context.get(), 1, 0, &own.gid), "ibv_query_gid");
  return own;
}

Owned<ibv_ah> Endpoint::make_ah(const ibv_gid& gid) const {
  ibv_ah_attr attributes{};
  attributes.port_num = 1;
  attributes.is_global = 1;
  attributes.grh.dgid = gid;
  return Owned<ibv_ah>(ibv_create_ah(pd.get(), &attributes));
}

void Endpoint::aim_at(const Address& target) {
  peer = target;
  ah = own(make_ah(target.gid).release(), "ibv_create_ah");
}

ibv_sge Endpoint::part(std::size_t offset, std::size_t length) const {
  return {reinterpret_cast<std::uintptr_t>(memory.data()) + offset,
          static_cast<std::uint32_t>(length), mr->lkey};
}

void Endpoint::receive(std::size_t count, std::size_t length) const {
  ibv_sge buffer = part(0, length);
  ibv_recv_wr request{receive_id, nullptr, &buffer, 1};
  ibv_recv_wr* bad = nullptr;
  for (std::size_t i = 0; i < count; ++i) {
    succeed(ibv_post_recv(qp.get(), &request, &bad), "ibv_post_recv");
  }
}

void Endpoint::post(ibv_wr_opcode opcode, ibv_sge local, std::uint32_t count) const {
  ibv_qp_ex* queue = ibv_qp_to_qp_ex(qp.get());
  ibv_wr_start(queue);
  for (std::uint32_t i = 0; i < count; ++i) {
    queue->wr_id = i;
    queue->wr_flags = IBV_SEND_SIGNALED;
    if (opcode == IBV_WR_RDMA_READ) {
      ibv_wr_rdma_read(queue, peer.rkey, peer.memory);
    } else if (opcode == IBV_WR_RDMA_WRITE) {
      ibv_wr_rdma_write(queue, peer.rkey, peer.memory);
    } else if (opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
      ibv_wr_rdma_write_imm(queue, peer.rkey, peer.memory, i);
    } else {
      ibv_wr_send_imm(queue, i);
    }
    ibv_wr_set_sge(queue, local.lkey, local.addr, local.length);
    ibv_wr_set_ud_addr(queue, ah.get(), peer.qp, peer.qkey);
  }
  succeed(ibv_wr_complete(queue), "ibv_wr_complete");
}

std::optional<Completion> Endpoint::poll() const {
  ibv_cq_ex* queue = cq.get();
  ibv_poll_cq_attr plain{};
  const int error = ibv_start_poll(queue, &plain);
  if (error == ENOENT) {
    return std::nullopt;
  }
  succeed(error, "ibv_start_poll");
  Completion completion{queue->wr_id,
                        ibv_wc_read_vendor_err(queue),
                        ibv_wc_read_opcode(queue),
                        ibv_wc_read_byte_len(queue),
                        ibv_wc_read_imm_data(queue),
                        ibv_wc_read_src_qp(queue),
                        ibv_wc_read_slid(queue),
                        std::nullopt};
  if (ibv_gid gid{}; channel && efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(queue), &gid) == 0) {
    completion.source = gid;
  }
  ibv_end_poll(queue);
  return completion;
}

Completion Endpoint::next() const {
  std::optional<Completion> completion;
  wait_until([&] { return (completion = poll()).has_value(); });
  return *completion;
}

std::uint32_t Endpoint::outcome(ibv_wr_opcode opcode, std::size_t length) const {
  post(opcode, part(0, length));
  return next().error;
}

}  // namespace vnic::test
