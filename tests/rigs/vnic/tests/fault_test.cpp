// Other processes, their deaths, and cuts.
#include <poll.h>

#include <thread>

#include "tests/fixture.hpp"

namespace vnic::test {
namespace {

using Processes = Pair;
using Cuts = Pair;
using LongTimeout = Pair;
using Switches = Pair;

constexpr auto other_host = "--host 1 --device efa";

TEST_F(Processes, ATargetThatMakesNoCallsIsRead) {
  Endpoint reader({.memory = 16 << 20});
  const Peer target(other_host, reader.address());
  reader.aim_at(target.address);
  std::ranges::fill(reader.memory, 0);
  EXPECT_EQ(reader.outcome(IBV_WR_RDMA_READ, reader.memory.size()), 0);
  EXPECT_TRUE(has_pattern(reader, reader.memory.size()));
}

TEST_F(Processes, ARestartedOneHasTheSameAddress) {
  std::optional<Peer> peer(std::in_place, other_host, near.address());
  near.aim_at(peer->address);
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 0);
  peer.reset();
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 9);
  peer.emplace(other_host, near.address());
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 0);
}

TEST_F(Processes, WorkInFlightFailsWhenItsTargetDies) {
  std::optional<Peer> peer(std::in_place, other_host, near.address());
  near.aim_at(peer->address);
  peer->stop();
  near.post(IBV_WR_SEND, near.part(0, 64), 100);
  near.post(IBV_WR_RDMA_READ, near.part(0, 4096), 100);
  EXPECT_FALSE(near.poll());
  peer.reset();
  for (int i = 0; i < 200; ++i) {
    ASSERT_EQ(near.next().error, 9);
  }
}

TEST_F(Processes, ShareTheirHostsTablesUntilTheyAreKilled) {
  for (const std::uint64_t processes : {3U, 1U}) {
    std::vector<std::unique_ptr<Peer>> neighbours;
    for (std::uint32_t i = 1; i < processes; ++i) {
      neighbours.push_back(std::make_unique<Peer>("--host 0", far.address()));
      EXPECT_EQ(neighbours.back()->address.qp, i);
      far.aim_at(neighbours.back()->address);
      EXPECT_EQ(far.outcome(IBV_WR_RDMA_READ), 0);
    }
    for (const char* table : {"qps", "ahs", "mrs"}) {
      EXPECT_EQ(figure(0, table), processes) << table;
    }
  }
}

TEST_F(Cuts, SilenceEndsInATimeout) {
  Endpoint newcomer;
  newcomer.aim_at(far.address());
  far.receive(2);
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 0);
  {
    const Cut cut(1);
    ibv_port_attr port{};
    ASSERT_EQ(ibv_query_port(far.context.get(), 1, &port), 0);
    EXPECT_EQ(port.state, IBV_PORT_ACTIVE);
    EXPECT_EQ(near.outcome(IBV_WR_SEND), 13);
    EXPECT_EQ(newcomer.outcome(IBV_WR_SEND), 15);
    EXPECT_EQ(far.outcome(IBV_WR_RDMA_READ), 15) << "and nothing was received before it";
  }
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 0);
  EXPECT_EQ(far.next().id, receive_id);
  EXPECT_FALSE(far.poll());
}

TEST_F(Cuts, AHostThatDoesNotExistIsUnreachable) {
  Address nowhere = far.address();
  nowhere.gid.raw[13] = 99;
  near.aim_at(nowhere);
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 15);
}

TEST_F(Cuts, WorkInFlightTimesOutToo) {
  const Peer peer(other_host, near.address());
  near.aim_at(peer.address);
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 0);
  peer.stop();
  near.post(IBV_WR_SEND, near.part(0, 8));
  const Cut cut(0);
  EXPECT_EQ(near.next().error, 13);
}

TEST_F(LongTimeout, AShorterCutLosesAndRepeatsNothing) {
  std::ranges::fill(near.memory, 0);
  for (int round = 0; round < 10; ++round) {
    far.receive(100);
    near.post(IBV_WR_RDMA_READ, near.part(0, near.memory.size()), 100);
    near.post(IBV_WR_SEND, near.part(0, 0), 50);
    {
      const Cut cut(round % 2);
      near.post(IBV_WR_SEND, near.part(0, 0), 50);
    }
    for (int i = 0; i < 200; ++i) {
      ASSERT_EQ(near.next().error, 0);
      ASSERT_EQ(i < 100 ? far.next().error : 0, 0);
    }
  }
  EXPECT_EQ(figure(1, "receives"), 1000);
  EXPECT_TRUE(has_pattern(near, near.memory.size()));
}

TEST_F(Cuts, APauseOutlastsTheTimeoutAndLosesNothing) {
  tool("--pause efa_1");
  far.receive();
  near.post(IBV_WR_SEND, near.part(0, 8));
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  EXPECT_FALSE(far.poll());
  tool("--restore efa_1");
  EXPECT_EQ(near.next().error, 0);
  EXPECT_EQ(far.next().length, 8);
}

TEST(Removal, AnEfaGoesWithoutAnEventAndComesBackOnceItIsClosed) {
  auto old = std::make_unique<Endpoint>(test::Setup{.device = 1});
  old->aim_at(old->address());
  tool("--remove efa_1");
  EXPECT_THROW(Endpoint({.device = 1}), std::runtime_error);
  EXPECT_EQ(ibv_alloc_pd(old->context.get()), nullptr);
  EXPECT_EQ(errno, ENODEV);
  std::jthread adding([] { tool("--add efa_1"); });
  old->post(IBV_WR_SEND, old->part(0, 8));
  std::this_thread::sleep_for(std::chrono::milliseconds(150));
  EXPECT_FALSE(old->poll());
  pollfd events{old->context->async_fd, POLLIN, 0};
  EXPECT_EQ(poll(&events, 1, 0), 0);
  EXPECT_THROW(Endpoint({.device = 1}), std::runtime_error);
  old.reset();
  adding.join();
  Endpoint fresh({.device = 1});
  fresh.aim_at(fresh.address());
  EXPECT_EQ(fresh.outcome(IBV_WR_RDMA_READ), 0);
}

TEST_F(Switches, DoNotReachEachOther) {
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 15);
  near.aim_at(near.address());
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 0);
}

}  // namespace
}  // namespace vnic::test
