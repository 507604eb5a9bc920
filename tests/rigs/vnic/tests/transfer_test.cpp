// What arrives, in what order, and with which error if it does not.
#include <numeric>

#include "core/chance.hpp"
#include "tests/fixture.hpp"

namespace vnic::test {
namespace {

using Sends = Pair;
using Rdma = Pair;
using InOrder = Pair;

class Writes : public Pair {
  void SetUp() override { ASSERT_TRUE(near.can_write()) << "this needs rdma-core 46 or later"; }
};

using LateWrites = Writes;
using RdmaQkeys = Pair;

TEST_F(Sends, EverySizeArrivesWholeAndAlone) {
  for (const std::size_t size : {0U, 1U, 4097U, 8928U}) {
    std::ranges::fill(far.memory, 0);
    far.receive(1, 9000);
    EXPECT_EQ(near.outcome(IBV_WR_SEND, size), 0);
    const Completion arrival = far.next();
    EXPECT_EQ(arrival.id, receive_id);
    EXPECT_EQ(arrival.length, size);
    EXPECT_EQ(arrival.source_qp, near.qp->qp_num);
    EXPECT_TRUE(has_pattern(far, size));
    EXPECT_EQ(far.memory[size], 0);
  }
}

TEST_F(Sends, GatherScatterAndInlineData) {
  std::array sources{near.part(0, 10), near.part(10, 20)};
  std::array targets{far.part(0, 7), far.part(7, 100)};
  for (const unsigned flags : {0U, unsigned{IBV_SEND_INLINE}}) {
    std::ranges::fill(far.memory, 0);
    ibv_recv_wr receive{receive_id, nullptr, targets.data(), 2};
    ibv_recv_wr* bad_receive = nullptr;
    ASSERT_EQ(ibv_post_recv(far.qp.get(), &receive, &bad_receive), 0);
    ibv_send_wr send{};
    send.opcode = IBV_WR_SEND;
    send.sg_list = sources.data();
    send.num_sge = 2;
    send.send_flags = flags;
    send.wr.ud = {near.ah.get(), near.peer.qp, usual_qkey};
    ibv_send_wr* bad = nullptr;
    EXPECT_EQ(ibv_post_send(near.qp.get(), &send, &bad), EINVAL) << "it is not signalled";
    send.send_flags |= IBV_SEND_SIGNALED;
    ASSERT_EQ(ibv_post_send(near.qp.get(), &send, &bad), 0);
    EXPECT_EQ(near.next().error, 0);
    EXPECT_EQ(far.next().length, 30);
    EXPECT_TRUE(has_pattern(far, 30));
  }
}

TEST_F(Sends, ArriveOnceEachButOutOfOrder) {
  const auto reordered = figure(1, "reordered");
  auto order = arrivals(256);
  EXPECT_FALSE(std::ranges::is_sorted(order));
  EXPECT_GT(figure(1, "reordered"), reordered);
  std::ranges::sort(order);
  std::vector<std::uint32_t> all(256);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_EQ(order, all);
}

TEST(Disorder, FollowsTheSeedAndTheQp) {
  const auto draws = [](std::uint64_t seed, std::uint32_t qp) {
    Chance chance({.fabric = {}, .seed = seed}, {}, qp);
    std::vector<std::chrono::microseconds> delays(100);
    std::ranges::generate(delays, [&] { return chance.delay(); });
    return delays;
  };
  EXPECT_EQ(draws(7, 0), draws(7, 0));
  EXPECT_NE(draws(7, 0), draws(8, 0));
  EXPECT_NE(draws(7, 0), draws(7, 1));
}

TEST_F(InOrder, NothingIsOvertaken) {
  EXPECT_TRUE(std::ranges::is_sorted(arrivals(256)));
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ, 1 << 16), 0);
  EXPECT_EQ(figure(1, "reordered"), 0);
}

TEST_F(Sends, SixteenBitCountersWrap) {
  const auto sent = figure(0, "sends");
  for (int burst = 0; burst < 280; ++burst) {
    ASSERT_EQ(arrivals(250).size(), 250);
  }
  EXPECT_EQ(figure(0, "sends") - sent, 70'000);
}

TEST_F(Sends, TheBufferIsReadAfterThePostReturns) {
  wait_until([&] {
    far.receive();
    near.memory[0] = 1;
    near.post(IBV_WR_SEND, near.part(0, 1));
    const auto early = near.poll();
    near.memory[0] = 2;
    EXPECT_EQ(early ? early->error : near.next().error, 0);
    EXPECT_EQ(far.next().error, 0);
    return far.memory[0] == 2;
  });
}

TEST_F(Sends, ADeviceReachesItself) {
  near.aim_at(near.address());
  near.receive();
  near.post(IBV_WR_SEND, near.part(0, 8));
  EXPECT_EQ(near.next().id + near.next().id, receive_id);
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 0);
}

TEST_F(Sends, AStrangerIsNamedByItsGid) {
  const auto arrival = [&] {
    far.receive();
    EXPECT_EQ(near.outcome(IBV_WR_SEND), 0);
    return far.next();
  };
  efadv_ah_attr handle{};
  ASSERT_EQ(efadv_query_ah(far.ah.get(), &handle, sizeof handle), 0);
  const Completion known = arrival();
  EXPECT_EQ(known.slid, handle.ahn);
  EXPECT_FALSE(known.source);

  far.ah.reset();
  const Completion stranger = arrival();
  EXPECT_EQ(stranger.slid, 0xffff);
  ASSERT_TRUE(stranger.source);
  EXPECT_TRUE(std::ranges::equal(stranger.source->raw, near.address().gid.raw));
}

TEST_F(Sends, ReceiverNotReadyIsRetriedAsOftenAsAsked) {
  Endpoint sender({.rnr_retry = 3});
  sender.aim_at(far.address());
  const auto refusals = figure(0, "rnrs");
  const auto failures = figure(0, "10");
  EXPECT_EQ(sender.outcome(IBV_WR_SEND), 10);
  EXPECT_EQ(figure(0, "rnrs") - refusals, 4);
  EXPECT_EQ(figure(0, "10") - failures, 1);
  far.receive();
  EXPECT_EQ(sender.outcome(IBV_WR_SEND), 0);
}

TEST_F(Sends, SevenRetriesAreEndless) {
  Endpoint sender({.rnr_retry = 7});
  sender.aim_at(far.address());
  const auto refusals = figure(0, "rnrs");
  sender.post(IBV_WR_SEND, sender.part(0, 8));
  wait_until([&] { return figure(0, "rnrs") > refusals + 10; });
  far.receive();
  EXPECT_EQ(sender.next().error, 0);
}

TEST_F(Sends, RemoteFaultsLeaveTheQpWorking) {
  far.receive(2, 8);
  ++near.peer.qkey;
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 9);
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 9);
  EXPECT_FALSE(far.poll());
  near.peer = far.address();
  near.peer.qp = 5000;
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 9);
  near.peer = far.address();
  EXPECT_EQ(near.outcome(IBV_WR_SEND, 9), 11);
  EXPECT_EQ(far.next().error, 6);
  EXPECT_EQ(near.outcome(IBV_WR_SEND, 8), 0);
}

TEST_F(Sends, ABadKeyEndsTheQp) {
  near.receive();
  near.post(IBV_WR_SEND, near.part(near.memory.size() - 7, 8));
  EXPECT_EQ(near.next().error, 5);
  const Completion flushed = near.next();
  EXPECT_EQ(flushed.id, receive_id);
  EXPECT_EQ(flushed.error, 1);
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 1);
  EXPECT_EQ(near.state(), IBV_QPS_ERR);
  EXPECT_EQ(far.outcome(IBV_WR_SEND), 9);
}

TEST_F(Sends, MoreThanOnePacketIsRefused) { EXPECT_EQ(near.outcome(IBV_WR_SEND, 8929), 6); }

TEST_F(Sends, AnotherPdsHandleIsRefused) {
  Endpoint other;
  other.peer = near.peer;
  other.ah.swap(near.ah);
  EXPECT_EQ(other.outcome(IBV_WR_SEND), 4);
  other.ah.swap(near.ah);
}

TEST_F(Sends, AReceiveIntoDeregisteredMemoryFails) {
  far.receive();
  far.mr.reset();
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 8);
  EXPECT_EQ(far.next().error, 5);
}

TEST_F(Sends, DestroyingTheHandleFlushesThem) {
  near.post(IBV_WR_SEND, near.part(0, 8));  // retried for ever
  near.ah.reset();
  EXPECT_EQ(near.next().error, 1);
  EXPECT_EQ(near.state(), IBV_QPS_RTS);
}

TEST_F(Rdma, EverySizeIsRead) {
  for (const std::size_t size : {0U, 1U, 2U, 3U, 4097U, 65535U}) {
    std::ranges::fill(near.memory, 0);
    EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ, size), 0);
    EXPECT_TRUE(has_pattern(near, size));
    EXPECT_EQ(near.memory[size], 0);
  }
}

TEST_F(Rdma, TheLastByteCanLandFirst) {
  constexpr std::size_t size = 256;
  const volatile std::uint8_t* bytes = near.memory.data();
  wait_until([&] {
    std::fill_n(near.memory.begin(), size, 0);
    near.post(IBV_WR_RDMA_READ, near.part(0, size));
    bool overtaken = false;
    wait_until([&] {
      overtaken |= bytes[size - 1] != 0 && bytes[0] == 0;
      return near.poll().has_value();
    });
    EXPECT_TRUE(has_pattern(near, size));
    return overtaken;
  });
}

TEST_F(Rdma, TheResponderNeedsAHandleInItsOwnPd) {
  Endpoint neighbour({.device = 1});
  neighbour.aim_at(near.address());
  far.ah.reset();
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 14);
  far.aim_at(near.address());
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 0);
}

TEST_F(Rdma, KeyRangeAndRightsAreChecked) {
  const auto register_anew = [&](unsigned rights) {
    far.mr.reset(ibv_reg_mr(far.pd.get(), far.memory.data(), 64, rights));
  };
  std::ranges::fill(near.memory, 0);
  near.peer.memory += 1;
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ, far.memory.size()), 7);
  near.peer.memory -= 2;
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 7);

  near.peer = far.address();
  far.mr.reset();
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 7);
  register_anew(IBV_ACCESS_REMOTE_READ);
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 7) << "the old key";
  register_anew(IBV_ACCESS_LOCAL_WRITE);
  near.peer = far.address();
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 7);
  EXPECT_EQ(std::ranges::max(near.memory), 0);
}

TEST_F(Rdma, ADestroyedQpAnswersNoMore) {
  far.qp.reset();
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 9);
}

TEST_F(Rdma, NothingLandsOnceTheQpIsDestroyed) {
  near.post(IBV_WR_RDMA_READ, near.part(0, near.memory.size()), 200);
  near.qp.reset();
  std::ranges::fill(near.memory, 0);
  Endpoint witness;
  witness.aim_at(far.address());
  for (int i = 0; i < 100; ++i) {
    ASSERT_EQ(witness.outcome(IBV_WR_RDMA_READ), 0);
  }
  EXPECT_EQ(std::ranges::max(near.memory), 0);
}

TEST_F(Writes, EverySizeIsWritten) {
  for (const std::size_t size : {0U, 1U, 4097U, 65535U}) {
    std::ranges::fill(far.memory, 0);
    EXPECT_EQ(near.outcome(IBV_WR_RDMA_WRITE, size), 0);
    EXPECT_TRUE(has_pattern(far, size));
    EXPECT_EQ(far.memory[size], 0);
  }
  EXPECT_FALSE(far.poll());
}

TEST_F(Writes, TheImmediateFollowsAllTheData) {
  std::ranges::fill(far.memory, 0);
  far.receive();
  near.post(IBV_WR_RDMA_WRITE_WITH_IMM, near.part(0, 1 << 16));
  const Completion notice = far.next();
  EXPECT_TRUE(has_pattern(far, 1 << 16));
  EXPECT_EQ(notice.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
  EXPECT_EQ(notice.length, 1 << 16);
  EXPECT_EQ(near.next().opcode, IBV_WC_RDMA_WRITE);
}

TEST_F(Writes, NeedAHandleAKeyAndAQp) {
  far.ah.reset();
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_WRITE), 14);
  far.aim_at(near.address());
  far.mr.reset();
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_WRITE), 7);
  far.qp.reset();
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_WRITE), 9);
}

TEST_F(LateWrites, LandBeforeALaterReadOrReceive) {
  far.receive();
  for (const auto opcode : {IBV_WR_RDMA_READ, IBV_WR_SEND}) {
    far.memory[100] = 0;
    EXPECT_EQ(near.outcome(IBV_WR_RDMA_WRITE, 101), 0);
    EXPECT_EQ(far.memory[100], 0);
    EXPECT_EQ(near.outcome(opcode, 1), 0);
    EXPECT_EQ(far.memory[100], pattern(100));
  }
}

TEST_F(RdmaQkeys, AreIgnoredWhileThoseOfSendsAreNot) {
  ++near.peer.qkey;
  far.receive();
  EXPECT_EQ(near.outcome(IBV_WR_RDMA_READ), 0);
  EXPECT_EQ(near.outcome(IBV_WR_SEND), 9);
}

}  // namespace
}  // namespace vnic::test
