// RC, SRQ and XRC through the library's own calls.
#include "tests/mlx5/end.hpp"

namespace vnic::test {
namespace {

constexpr std::uint32_t whole = 1 << 19;

struct Rc : testing::Test {
  [[nodiscard]] ibv_wc_status send(std::uint32_t length = 8) const {
    near.post(near.request(IBV_WR_SEND, far), length);
    return near.next().status;
  }

  End near{{.device = 0}};
  End far{{.device = 1}};
};

TEST(Transfers, EveryOperationMovesItsDataOnRcAndXrc) {
  for (const bool xrc : {false, true}) {
    for (const auto opcode : {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ}) {
      const End near({.device = 0, .type = xrc ? IBV_QPT_XRC_SEND : IBV_QPT_RC});
      const End far({.device = 1, .type = xrc ? IBV_QPT_XRC_RECV : IBV_QPT_RC});
      join(near, far);
      far.receive(5, whole);
      ibv_send_wr request = near.request(opcode, far);
      request.imm_data = 77;
      near.post(request, whole);
      ASSERT_EQ(near.next().status, IBV_WC_SUCCESS);
      EXPECT_TRUE(near.memory == far.memory);
      EXPECT_EQ(near.memory[0], opcode == IBV_WR_RDMA_READ ? 2 : 1);
      if (opcode != IBV_WR_RDMA_READ) {
        const ibv_wc arrival = far.next();
        EXPECT_EQ(std::tuple(arrival.wr_id, arrival.byte_len, arrival.imm_data, arrival.qp_num),
                  std::tuple(5U, whole, 77U, far.qp->qp_num));
      }
    }
  }
}

TEST(Transfers, SmallOnesArriveInTheCompletionUnlessThatIsTurnedOff) {
  for (const bool scatter : {true, false}) {
    const End near({.device = 0});
    const End far({.device = 1, .scatter = scatter});
    join(near, far);
    far.receive(0);
    near.post(near.request(IBV_WR_SEND, far), 32);
    ASSERT_EQ(near.next().status, IBV_WC_SUCCESS);
    EXPECT_EQ(far.memory[31] == near.memory[31], !scatter);
    ASSERT_EQ(far.next().byte_len, 32U);
    EXPECT_EQ(far.memory[31], near.memory[31]);
  }
}

TEST_F(Rc, ASmallReadArrivesInTheCompletion) {
  join(near, far);
  const auto before = figure(0, "scattered_to_cqe");
  near.post(near.request(IBV_WR_RDMA_READ, far), 32);
  ASSERT_EQ(near.next().status, IBV_WC_SUCCESS);
  EXPECT_EQ(near.memory[31], far.memory[31]);
  EXPECT_EQ(figure(0, "scattered_to_cqe"), before + 1);
}

TEST_F(Rc, TransitionsAndMasksAreChecked) {
  ibv_qp_attr path = far.path();
  EXPECT_EQ(ibv_modify_qp(near.qp.get(), &path, rtr_mask & ~IBV_QP_RQ_PSN), EINVAL);
  EXPECT_EQ(ibv_modify_qp(near.qp.get(), &path, rtr_mask | IBV_QP_SQ_PSN), EINVAL);
  path.max_dest_rd_atomic = 17;
  EXPECT_EQ(ibv_modify_qp(near.qp.get(), &path, rtr_mask), EINVAL);
  path.qp_state = IBV_QPS_RTS;
  EXPECT_EQ(ibv_modify_qp(near.qp.get(), &path, IBV_QP_STATE), EINVAL);
  EXPECT_EQ(near.state(), IBV_QPS_INIT);
  EXPECT_EQ(ibv_destroy_cq(near.cq.get()), EBUSY);
}

TEST(Paths, AWrongLidQpOrPsnIsNotDelivered) {
  for (int mistake = 0; mistake < 4; ++mistake) {
    const End near({.device = 0});
    const End far({.device = 1});
    ibv_qp_attr path = far.path();
    path.ah_attr.dlid = mistake == 1 ? 12 : 11;  // the port has 8 to 11
    path.dest_qp_num += mistake == 2 ? 1 : 0;
    path.sq_psn += mistake == 3 ? 1 : 0;
    aim(*near.qp, path);
    aim(*far.qp, near.path());
    far.receive(0);
    near.post(near.request(IBV_WR_SEND, far), 8);
    EXPECT_EQ(near.next().status, mistake == 0 ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(far.idle(), mistake != 0);
  }
  EXPECT_NE(tool("--stats").find(R"("manual", "sidr": false, "dlid": 11, "slid": 4)"),
            std::string::npos);
}

TEST_F(Rc, ACutIsSilentAndTheErrorFlushesUnsignalledWork) {
  join(near, far);
  const Outage cut("--cut mlx5_1", "--restore mlx5_1");
  near.receive(3);
  ibv_send_wr request = near.request(IBV_WR_RDMA_WRITE, far);
  for (request.send_flags = 0; request.wr_id < 3; ++request.wr_id) {
    near.post(request, 8);
  }
  std::array<ibv_wc_status, 4> statuses{};
  for (std::size_t i = 0; i < statuses.size(); ++i) {
    const ibv_wc completion = near.next();
    statuses.at(completion.wr_id) = completion.status;
  }
  EXPECT_EQ(statuses, (std::array{IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR,
                                  IBV_WC_WR_FLUSH_ERR}));
  EXPECT_EQ(send(), IBV_WC_WR_FLUSH_ERR);
  near.receive(4);
  EXPECT_EQ(near.next().status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_FALSE(readable(far.context->async_fd));
  EXPECT_EQ(far.state(), IBV_QPS_RTS);
}

TEST_F(Rc, APortThatGoesDownSaysSo) {
  join(near, far);
  {
    const Outage down("--port-down mlx5_1", "--port-up mlx5_1");
    EXPECT_EQ(far.next_event(), IBV_EVENT_PORT_ERR);
    ibv_port_attr port{};
    ASSERT_EQ(ibv_query_port(far.context.get(), 1, &port), 0);
    EXPECT_EQ(port.state, IBV_PORT_DOWN);
    EXPECT_EQ(send(), IBV_WC_RETRY_EXC_ERR);
  }
  EXPECT_EQ(far.next_event(), IBV_EVENT_PORT_ACTIVE);
}

TEST_F(Rc, RnrRetriesRunOut) {
  ibv_qp_attr path = far.path();
  path.rnr_retry = 2;
  aim(*near.qp, path);
  aim(*far.qp, near.path());
  const auto before = figure(0, "rnrs");
  EXPECT_EQ(send(), IBV_WC_RNR_RETRY_EXC_ERR);
  EXPECT_EQ(figure(0, "rnrs"), before + 3);
}

TEST_F(Rc, SevenRnrRetriesAreEndless) {
  join(near, far);
  const auto before = figure(0, "rnrs");
  near.post(near.request(IBV_WR_SEND, far), 8);
  await([&] { return figure(0, "rnrs") > before + 8; });
  far.receive(0);
  EXPECT_EQ(near.next().status, IBV_WC_SUCCESS);
}

TEST_F(Rc, AReceiveThatIsTooSmallFailsBothEnds) {
  join(near, far);
  far.receive(0, 99);
  EXPECT_EQ(send(100), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(far.next().status, IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(far.state(), IBV_QPS_ERR);
}

TEST_F(Rc, LocalAndRemoteRangesAreChecked) {
  join(near, far);
  ibv_send_wr request = near.request(IBV_WR_RDMA_WRITE, far);
  ++request.wr.rdma.remote_addr;
  near.post(request, whole);
  EXPECT_EQ(near.next().status, IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(far.next_event(), IBV_EVENT_QP_ACCESS_ERR);

  const End alone({.device = 0});
  aim(*alone.qp, alone.path());
  alone.receive(0, 2 * whole);
  alone.post(alone.request(IBV_WR_SEND, alone), whole + 1);
  EXPECT_EQ(alone.next().status, IBV_WC_LOC_PROT_ERR);
}

TEST_F(Rc, AnArmedCqFiresOnce) {
  join(near, far);
  ASSERT_EQ(ibv_req_notify_cq(far.cq.get(), 0), 0);
  EXPECT_FALSE(readable(far.channel->fd));
  far.receive(0);
  far.receive(1);
  ASSERT_EQ(send(), IBV_WC_SUCCESS);
  ASSERT_EQ(send(), IBV_WC_SUCCESS);
  ibv_cq* fired = nullptr;
  void* context = nullptr;
  ASSERT_EQ(ibv_get_cq_event(far.channel.get(), &fired, &context), 0);
  ibv_ack_cq_events(fired, 1);
  EXPECT_FALSE(readable(far.channel->fd));
  ASSERT_EQ(ibv_req_notify_cq(far.cq.get(), 0), 0);
  EXPECT_TRUE(readable(far.channel->fd)) << "two completions are still unpolled";
}

TEST(Srq, ItsLimitAndItsLastReceiveRaiseEvents) {
  const End near({.device = 0});
  const End far({.device = 1, .srq = true});
  join(near, far);
  far.receive(0);
  far.receive(1);
  ibv_srq_attr limit{0, 0, 2};
  ASSERT_EQ(ibv_modify_srq(far.srq.get(), &limit, IBV_SRQ_LIMIT), 0);
  near.post(near.request(IBV_WR_SEND, far), 8);
  EXPECT_EQ(far.next().wr_id, 0U);
  EXPECT_EQ(far.next_event(), IBV_EVENT_SRQ_LIMIT_REACHED);
  ibv_qp_attr error{};
  error.qp_state = IBV_QPS_ERR;
  ASSERT_EQ(ibv_modify_qp(far.qp.get(), &error, IBV_QP_STATE), 0);
  EXPECT_EQ(far.next_event(), IBV_EVENT_QP_LAST_WQE_REACHED);
  EXPECT_TRUE(far.idle()) << "an SRQ is not flushed";
}

struct Xrc : testing::Test {
  Xrc() { join(near, far); }

  [[nodiscard]] ibv_wc_status through(ibv_srq& srq, ibv_wr_opcode opcode) const {
    ibv_send_wr request = near.request(opcode, far);
    EXPECT_EQ(ibv_get_srq_num(&srq, &request.qp_type.xrc.remote_srqn), 0);
    near.post(request, 8);
    return near.next().status;
  }

  End near{{.device = 0, .type = IBV_QPT_XRC_SEND}};
  End far{{.device = 1, .type = IBV_QPT_XRC_RECV}};
};

TEST_F(Xrc, EachRequestChoosesItsSrq) {
  const auto second = far.make_srq(*far.pd);
  far.receive(1);
  far.receive(2, 8, second.get());
  ASSERT_EQ(through(*second, IBV_WR_SEND), IBV_WC_SUCCESS);
  EXPECT_EQ(far.next().wr_id, 2U);
  EXPECT_EQ(std::tuple(figure(0, "xrc_send_qps"), figure(1, "xrc_recv_qps"), figure(1, "srqs")),
            std::tuple(1U, 1U, 2U));
}

TEST_F(Xrc, RdmaIsCheckedAgainstThePdOfTheSrq) {
  const auto other = own(ibv_alloc_pd(far.context.get()), ibv_dealloc_pd);
  EXPECT_EQ(through(*far.make_srq(*other), IBV_WR_RDMA_READ), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Xrc, AnSrqOfAnotherDomainFailsTheConnection) {
  const End stranger({.device = 1, .type = IBV_QPT_XRC_RECV});
  stranger.receive(0);
  EXPECT_EQ(through(*stranger.srq, IBV_WR_SEND), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(far.next_event(), IBV_EVENT_QP_REQ_ERR);
  EXPECT_EQ(far.state(), IBV_QPS_ERR);
}

TEST(Lacking, QueuePairsRunOutAndComeBack) {
  const End end({});
  std::array more{end.make_qp(), end.make_qp(), end.make_qp()};
  EXPECT_THROW((void)end.make_qp(), std::system_error);
  more[1].reset();
  EXPECT_EQ(std::tuple(figure(0, "qps"), figure(0, "qps_peak")), std::tuple(3U, 4U));
  EXPECT_NO_THROW((void)end.make_qp());
}

TEST(Lacking, XrcAndThreadDomainsAreRefused) {
  EXPECT_THROW(End({.type = IBV_QPT_XRC_SEND}), std::system_error);
  EXPECT_THROW(End({.type = IBV_QPT_XRC_RECV}), std::system_error);
  EXPECT_THROW(End({.thread_domain = true}), std::system_error);
}

TEST(Lacking, SendsGoWithoutBlueFlame) {
  const End end({});
  aim(*end.qp, end.path());
  end.post(end.request(IBV_WR_RDMA_WRITE, end), 8);
  EXPECT_EQ(end.next().status, IBV_WC_SUCCESS);
  EXPECT_EQ(std::tuple(figure(0, "doorbells"), figure(0, "blueflames")), std::tuple(1U, 0U));
}

}  // namespace
}  // namespace vnic::test
