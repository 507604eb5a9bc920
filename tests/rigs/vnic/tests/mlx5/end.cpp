#include "tests/mlx5/end.hpp"

#include <fcntl.h>
#include <poll.h>

namespace vnic::test {
namespace {

constexpr int all_rights =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

std::vector<std::uint8_t> patterned(int device) {
  std::vector<std::uint8_t> memory(1 << 19);
  for (auto i = static_cast<std::size_t>(device); std::uint8_t& byte : memory) {
    byte = static_cast<std::uint8_t>(1 + i++ % 251);
  }
  return memory;
}

}  // namespace

Owned<ibv_context> open_device(int device) {
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(&count),
                                                                  ibv_free_device_list);
  for (int i = 0; i < count; ++i) {
    if (list.get()[i]->name == "mlx5_" + std::to_string(device)) {
      return own(ibv_open_device(list.get()[i]), ibv_close_device);
    }
  }
  throw std::system_error(ENODEV, std::generic_category());
}

bool readable(int fd) {
  pollfd descriptor{fd, POLLIN, 0};
  return poll(&descriptor, 1, 0) == 1;
}

End::End(Options wanted)
    : options(wanted),
      memory(patterned(options.device)),
      context(open_device(options.device)),
      pd(own(ibv_alloc_pd(context.get()), ibv_dealloc_pd)),
      mr(own(ibv_reg_mr(pd.get(), memory.data(), memory.size(), all_rights), ibv_dereg_mr)),
      channel(own(ibv_create_comp_channel(context.get()), ibv_destroy_comp_channel)),
      cq(own(ibv_create_cq(context.get(), options.cq_depth, nullptr, channel.get(), 0),
             ibv_destroy_cq)) {
  if (options.thread_domain) {
    ibv_td_init_attr plain{};
    thread_domain = own(ibv_alloc_td(context.get(), &plain), ibv_dealloc_td);
    ibv_parent_domain_init_attr both{};
    both.pd = pd.get();
    both.td = thread_domain.get();
    parent = own(ibv_alloc_parent_domain(context.get(), &both), ibv_dealloc_pd);
  }
  if (options.type == IBV_QPT_XRC_RECV) {
    ibv_xrcd_init_attr unnamed{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    xrcd = own(ibv_open_xrcd(context.get(), &unnamed), ibv_close_xrcd);
  }
  if (options.srq || xrcd) {
    srq = make_srq(*pd);
  }
  qp = make_qp();
}

Owned<ibv_srq> End::make_srq(ibv_pd& domain) const {
  ibv_srq_init_attr_ex wish{};
  wish.attr = {depth, 1, 0};
  wish.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                   (xrcd ? IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ : 0);
  wish.srq_type = xrcd ? IBV_SRQT_XRC : IBV_SRQT_BASIC;
  wish.pd = &domain;
  wish.xrcd = xrcd.get();
  wish.cq = cq.get();
  return own(ibv_create_srq_ex(context.get(), &wish), ibv_destroy_srq);
}

Owned<ibv_qp> End::make_qp() const {
  ibv_qp_init_attr_ex wish{};
  wish.qp_type = options.type;
  if (xrcd) {
    wish.comp_mask = IBV_QP_INIT_ATTR_XRCD;
    wish.xrcd = xrcd.get();
  } else {
    wish.comp_mask = IBV_QP_INIT_ATTR_PD;
    wish.pd = parent ? parent.get() : pd.get();
    wish.send_cq = wish.recv_cq = cq.get();
    wish.srq = srq.get();
    wish.cap = {depth, srq || options.type != IBV_QPT_RC ? 0 : depth, 1, 1, 0};
  }
  mlx5dv_qp_init_attr extra{};
  extra.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS;
  extra.create_flags = options.scatter ? MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE
                                       : MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
  auto made = own(mlx5dv_create_qp(context.get(), &wish, &extra), ibv_destroy_qp);
  ibv_qp_attr init{};
  init.qp_state = IBV_QPS_INIT;
  init.port_num = 1;
  init.qp_access_flags = all_rights;
  EXPECT_EQ(ibv_modify_qp(made.get(), &init,
                          IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            0);
  return made;
}

ibv_qp_attr End::path(const ibv_qp* to) const {
  ibv_port_attr port{};
  EXPECT_EQ(ibv_query_port(context.get(), 1, &port), 0);
  ibv_qp_attr way{};
  way.qp_state = IBV_QPS_RTR;
  way.ah_attr.dlid = port.lid;
  way.ah_attr.port_num = 1;
  way.path_mtu = IBV_MTU_4096;
  way.dest_qp_num = (to ? to : qp.get())->qp_num;
  way.rq_psn = way.sq_psn = first_psn;
  way.max_dest_rd_atomic = way.max_rd_atomic = way.min_rnr_timer = 1;
  way.timeout = 20;
  way.retry_cnt = way.rnr_retry = 7;
  return way;
}

void aim(ibv_qp& qp, ibv_qp_attr path) {
  EXPECT_EQ(ibv_modify_qp(&qp, &path, rtr_mask), 0);
  path.qp_state = IBV_QPS_RTS;
  EXPECT_EQ(ibv_modify_qp(&qp, &path,
                          IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                              IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
            0);
}

void join(const End& one, const End& other) {
  aim(*one.qp, other.path());
  aim(*other.qp, one.path());
}

ibv_sge End::part(std::size_t offset, std::uint32_t length) const {
  return {reinterpret_cast<std::uint64_t>(memory.data() + offset), length, mr->lkey};
}

void End::receive(std::uint64_t id, std::uint32_t length, ibv_srq* queue) const {
  ibv_sge buffer = part(0, length);
  ibv_recv_wr request{id, nullptr, &buffer, 1};
  ibv_recv_wr* bad = nullptr;
  ASSERT_EQ(srq ? ibv_post_srq_recv(queue ? queue : srq.get(), &request, &bad)
                : ibv_post_recv(qp.get(), &request, &bad),
            0);
}

ibv_send_wr End::request(ibv_wr_opcode opcode, const End& peer) const {
  ibv_send_wr made{};
  made.opcode = opcode;
  made.send_flags = IBV_SEND_SIGNALED;
  made.wr.rdma = {peer.part(0, 0).addr, peer.mr->rkey};
  if (options.type == IBV_QPT_XRC_SEND) {
    EXPECT_EQ(ibv_get_srq_num(peer.srq.get(), &made.qp_type.xrc.remote_srqn), 0);
  }
  return made;
}

void End::post(ibv_send_wr request, std::uint32_t length, ibv_qp* on) const {
  ibv_sge buffer = part(0, length);
  request.sg_list = &buffer;
  request.num_sge = 1;
  ibv_send_wr* bad = nullptr;
  ASSERT_EQ(ibv_post_send(on ? on : qp.get(), &request, &bad), 0);
}

ibv_wc End::next() const {
  ibv_wc completion{};
  await([&] { return ibv_poll_cq(cq.get(), 1, &completion) != 0; });
  return completion;
}

bool End::idle() const {
  ibv_wc completion{};
  return ibv_poll_cq(cq.get(), 1, &completion) == 0;
}

ibv_event_type End::next_event() const {
  await([&] { return readable(context->async_fd); });
  ibv_async_event event{};
  EXPECT_EQ(ibv_get_async_event(context.get(), &event), 0);
  ibv_ack_async_event(&event);
  return event.event_type;
}

ibv_qp_state End::state() const {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr wish{};
  EXPECT_EQ(ibv_query_qp(qp.get(), &attributes, IBV_QP_STATE, &wish), 0);
  return attributes.qp_state;
}

}  // namespace vnic::test
