// Objects, limits, events and generations.
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>

#include <thread>

#include "tests/fixture.hpp"

namespace vnic::test {
namespace {

using Objects = Pair;
using SendGeneration = Pair;
using ReadGeneration = Pair;

class Events : public Pair {
 protected:
  static void arm(const Endpoint& endpoint) {
    ASSERT_EQ(ibv_req_notify_cq(ibv_cq_ex_to_cq(endpoint.cq.get()), 0), 0);
  }

  static bool readable(const Endpoint& endpoint, int patience_ms) {
    pollfd channel{endpoint.channel->fd, POLLIN, 0};
    return poll(&channel, 1, patience_ms) == 1;
  }

  static bool take_event(const Endpoint& endpoint, int patience_ms = 60'000) {
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    if (!readable(endpoint, patience_ms) ||
        ibv_get_cq_event(endpoint.channel.get(), &cq, &context) != 0) {
      return false;
    }
    ibv_ack_cq_events(cq, 1);
    return cq == ibv_cq_ex_to_cq(endpoint.cq.get());
  }

  /// As a sleeping worker waits.
  static Completion sleep_for_next(const Endpoint& endpoint) {
    std::optional<Completion> completion;
    wait_until([&] {
      arm(endpoint);
      completion = endpoint.poll();
      return completion || !take_event(endpoint);
    });
    return completion.value();
  }
};

std::uint32_t part_of(const Endpoint& endpoint) {
  ibv_device_attr attributes{};
  EXPECT_EQ(ibv_query_device(endpoint.context.get(), &attributes), 0);
  return attributes.vendor_part_id;
}

int error_registering(const Endpoint& endpoint, void* memory, unsigned rights) {
  const Owned<ibv_mr> mr(ibv_reg_mr(endpoint.pd.get(), memory, 8, rights));
  return mr ? 0 : errno;
}

TEST_F(Objects, TransitionsAreChecked) {
  const Endpoint fresh({.ready = false});
  constexpr int addressing = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
  ibv_qp_attr attributes{};
  const auto move_to = [&](ibv_qp_state state, int mask) {
    attributes.qp_state = state;
    return fresh.modify(attributes, mask);
  };
  EXPECT_EQ(move_to(IBV_QPS_INIT, addressing), EINVAL) << "port 0";
  attributes.port_num = 1;
  EXPECT_EQ(move_to(IBV_QPS_RTR, 0), EINVAL);
  EXPECT_EQ(move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT), EINVAL);
  EXPECT_EQ(move_to(IBV_QPS_INIT, addressing | IBV_QP_ACCESS_FLAGS), EOPNOTSUPP);
  attributes.qkey = 0x8000'0000;
  EXPECT_EQ(move_to(IBV_QPS_INIT, addressing), EPERM);
  attributes.qkey = usual_qkey;
  EXPECT_EQ(move_to(IBV_QPS_INIT, addressing), 0);

  fresh.receive();
  far.aim_at(fresh.address());
  EXPECT_EQ(far.outcome(IBV_WR_SEND), 9) << "INIT does not receive";
  EXPECT_EQ(move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN), EINVAL);
  EXPECT_EQ(move_to(IBV_QPS_RTR, 0), 0);
  EXPECT_EQ(far.outcome(IBV_WR_SEND), 0);
  EXPECT_EQ(move_to(IBV_QPS_RTS, 0), EINVAL);
  EXPECT_EQ(move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN), 0);
  EXPECT_EQ(move_to(IBV_QPS_RTS, IBV_QP_RNR_RETRY), EINVAL);
  EXPECT_EQ(fresh.state(), IBV_QPS_RTS);
}

TEST_F(Objects, WhatIsInUseStays) {
  EXPECT_EQ(ibv_dealloc_pd(near.pd.get()), EBUSY);
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 0);
}

TEST_F(Objects, QpNumbersAreTheLowestFree) {
  const Endpoint second;
  EXPECT_EQ(near.qp->qp_num, 0);
  EXPECT_EQ(second.qp->qp_num, 1);
  near.qp.reset();
  EXPECT_EQ(Endpoint().qp->qp_num, 0);
}

TEST_F(Objects, HandlesRunOut) {
  const auto refused = figure(0, "ahs_refused");
  std::vector<Owned<ibv_ah>> handles;
  ibv_gid gid = near.address().gid;
  for (gid.raw[15] = 10; auto handle = near.make_ah(gid); ++gid.raw[15]) {
    handles.push_back(std::move(handle));
    ASSERT_LT(handles.size(), 4);
  }
  EXPECT_EQ(errno, ENOMEM);
  EXPECT_EQ(figure(0, "ahs"), 4);
  EXPECT_EQ(figure(0, "ahs_peak"), 4);
  EXPECT_EQ(figure(0, "ahs_refused") - refused, 1);
  EXPECT_TRUE(near.make_ah(near.peer.gid)) << "a second handle for a GID shares the entry";
  handles.pop_back();
  EXPECT_TRUE(near.make_ah(gid));
  EXPECT_FALSE(near.make_ah(ibv_gid{}));
  EXPECT_EQ(errno, EINVAL);
}

TEST_F(Objects, RegistrationsRunOut) {
  std::vector<Owned<ibv_mr>> regions;
  while (ibv_mr* mr = ibv_reg_mr(near.pd.get(), near.memory.data(), 8, 0)) {
    regions.emplace_back(mr);
    ASSERT_LT(regions.size(), 8);
  }
  EXPECT_EQ(errno, ENOMEM);
  EXPECT_EQ(figure(0, "mrs"), 8);
  regions.pop_back();
  EXPECT_EQ(error_registering(near, near.memory.data(), 0), 0);
}

TEST_F(Objects, RegistrationChecksRightsAndMemory) {
  constexpr unsigned local = IBV_ACCESS_LOCAL_WRITE;
  void* memory = near.memory.data();
  EXPECT_EQ(error_registering(near, memory, local | IBV_ACCESS_REMOTE_ATOMIC), EOPNOTSUPP);
  EXPECT_EQ(error_registering(near, memory, IBV_ACCESS_REMOTE_WRITE), EINVAL);
  EXPECT_EQ(error_registering(near, memory, local | IBV_ACCESS_RELAXED_ORDERING), 0);
  void* constant = mmap(nullptr, 8, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT_EQ(error_registering(near, constant, 0), 0);
  EXPECT_EQ(error_registering(near, constant, local), EFAULT);
  munmap(constant, 8);
}

void overflow_a_cq() {
  Endpoint endpoint({.cq_depth = 16});
  endpoint.aim_at(endpoint.address());
  endpoint.post(IBV_WR_RDMA_READ, endpoint.part(0, 8), 17);
  std::this_thread::sleep_for(std::chrono::minutes(1));
}

// The child is forked, so this also shows that a child can open devices of its own.
TEST_F(Objects, AnOverflowingCqEndsTheProgram) {
  EXPECT_DEATH(overflow_a_cq(), "a CQ of 16 entries overflowed");
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 0);
}

TEST_F(Objects, AFullCqThatIsDrainedToTheEndHasNotOverflowed) {
  Endpoint endpoint({.cq_depth = 16});
  endpoint.aim_at(far.address());
  for (int lap = 0; lap < 3; ++lap) {
    const auto reads = figure(0, "reads");
    endpoint.post(IBV_WR_RDMA_READ, endpoint.part(0, 8), 16);
    wait_until([&] { return figure(0, "reads") == reads + 16; });
    ibv_poll_cq_attr plain{};
    ASSERT_EQ(ibv_start_poll(endpoint.cq.get(), &plain), 0);
    int polled = 1;
    while (ibv_next_poll(endpoint.cq.get()) == 0) {
      ++polled;
    }
    ibv_end_poll(endpoint.cq.get());
    EXPECT_EQ(polled, 16);
  }
}

TEST_F(Events, OneArmGivesOneEvent) {
  ASSERT_EQ(fcntl(far.channel->fd, F_SETFL, O_NONBLOCK), 0);
  far.receive(3);
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 0);
  EXPECT_EQ(far.next().error, 0);
  arm(far);
  EXPECT_FALSE(readable(far, 0));
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 0);
  EXPECT_TRUE(take_event(far));
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 0);
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  EXPECT_EQ(ibv_get_cq_event(far.channel.get(), &cq, &context), -1);
  EXPECT_EQ(errno, EAGAIN);
}

TEST_F(Events, NoArmIsMissed) {
  constexpr int rounds = 2000;
  near.receive();
  far.receive();
  const auto await_receive = [](const Endpoint& endpoint) {
    while (sleep_for_next(endpoint).id != receive_id) {
    }
    endpoint.receive();
  };
  const std::jthread echo([&] {
    for (int i = 0; i < rounds; ++i) {
      await_receive(far);
      far.post(IBV_WR_SEND, far.part(64, 8));
    }
  });
  const auto events = figure(0, "events");
  for (int i = 0; i < rounds; ++i) {
    near.post(IBV_WR_SEND, near.part(64, 8));
    await_receive(near);
  }
  EXPECT_GT(figure(0, "events"), events);
}

TEST_F(Events, AnUnreadEventGoesWithItsCq) {
  arm(near);
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 0);
  EXPECT_TRUE(readable(near, 60'000));
  near.qp.reset();
  near.cq.reset();
  EXPECT_FALSE(readable(near, 0));
}

TEST_F(SendGeneration, HasNothingButSends) {
  EXPECT_EQ(part_of(near), 0xefa0);
  EXPECT_EQ(near.abilities.device_caps, 0);
  EXPECT_EQ(error_registering(near, near.memory.data(), IBV_ACCESS_REMOTE_READ), EOPNOTSUPP);
  const Owned<ibv_comp_channel> channel(ibv_create_comp_channel(near.context.get()));
  EXPECT_EQ(ibv_create_cq(near.context.get(), 16, nullptr, channel.get(), 0), nullptr);
  EXPECT_THROW(Endpoint({.rnr_retry = 3}), std::system_error);
  EXPECT_EQ(arrivals(100).size(), 100);
}

TEST_F(SendGeneration, DoesNotRetry) {
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 10);
  EXPECT_EQ(figure(0, "rnrs"), 1);
}

TEST_F(ReadGeneration, ReadsButDoesNotWrite) {
  EXPECT_EQ(part_of(near), 0xefa0);
  EXPECT_FALSE(near.can_write());
  EXPECT_EQ(
      error_registering(near, near.memory.data(), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE),
      EOPNOTSUPP);
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 0);
}

TEST_F(ReadGeneration, SendsToALaterOneButCannotReadIt) {
  const Peer later("--host 1 --device efa --generation write", near.address());
  near.aim_at(later.address);
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 0);
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 18);
}

}  // namespace
}  // namespace vnic::test
