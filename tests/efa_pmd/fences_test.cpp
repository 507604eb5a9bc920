// Copies that fail, and fences.

#include <set>

#include "base/units.hpp"
#include "efa_pmd/devices.hpp"
#include "efa_pmd/port.hpp"
#include "pmd/memory.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

constexpr std::size_t page = 4 * kib;

/// Where a peer would be told to aim its copies now.
efa::QueueAddress rdma_qp_of(const Host& host) {
  efa::RdmaQp::Access access(*static_cast<efa::Port&>(*host.port).rdma_qp());
  must(access.open());
  return access.srd()->address();
}

/// The parameter is the direction of the copies.
class Copies : public testing::TestWithParam<Rights> {
 protected:
  /// A lane that has made one copy, so that its near end knows the way.
  struct Used {
    Used(Rig& rig, std::size_t size)
        : link(rig.link()),
          local(rig.connector, pattern(1, size)),
          remote(rig.acceptor, pattern(2, size)),
          import(remote.share(link, Memory::Kind::plain, Rights::read_write).value()) {
      EXPECT_TRUE(run(rig, link.near, GetParam(), {local.copy(0, import, 0, 1)}));
      local_before = local.text();
      remote_before = remote.text();
    }
    [[nodiscard]] std::vector<pmd::Copy> whole() const {
      return {local.copy(0, import, 0, local.text().size())};
    }
    [[nodiscard]] bool untouched() const {
      return local.text() == local_before && remote.text() == remote_before;
    }
    [[nodiscard]] pmd::CopyState post(std::uint64_t cookie) const {
      return GetParam() == Rights::read ? link.near.lane->read(whole(), cookie)
                                        : link.near.lane->write(whole(), cookie);
    }

    Link link;
    Memory local;
    Memory remote;
    pmd::Import import;
    std::string local_before;
    std::string remote_before;
  };

  void SetUp() override { APPLIES_IF(has_rdma()); }

  Rig rig{between("efa_0", "efa_1")};
};

INSTANTIATE_TEST_SUITE_P(Efa, Copies, testing::Values(Rights::read, Rights::write),
                         [](const auto& one) {
                           return one.param == Rights::read ? "read" : "write";
                         });

TEST_P(Copies, UseTheBestOperationThatTheDeviceHas) {
  const Used used(rig, page);
  const bool by_write = GetParam() == Rights::write && generation() == "write";
  const char* const device = GetParam() == Rights::write && !by_write ? "efa_1" : "efa_0";
  const char* const operation = by_write ? "writes" : "reads";
  const std::uint64_t before = counter(device, operation);
  ASSERT_TRUE(run(rig, used.link.near, GetParam(), used.whole()));
  EXPECT_TRUE(used.local.text() == used.remote.text());
  EXPECT_EQ(counter(device, operation), before + 1);
}

TEST_P(Copies, AFenceStopsAPeerThatKnowsTheWayHoweverLateItActs) {
  const Used used(rig, page);
  const efa::QueueAddress known = rdma_qp_of(rig.acceptor);
  // As a paused peer would, it acts before it reads its mail.
  rig.connector.mode = Host::Mode::stopped;
  used.link.far.lane->gate()->fence();
  const Deadline packets_have_gone = after(2500ms);
  rig.until("the lane to be long gone",
            [&] { return used.link.far.closed && Clock::now() > packets_have_gone; });
  // The model gives out the lowest free number, to queue pairs of either kind.
  efa::RdmaQp::Access(*static_cast<efa::Port&>(*rig.acceptor.port).rdma_qp()).replace();
  const auto other = must(rig.acceptor.rail->open_port({.receive_credits = 1, .send_credits = 1}));
  if (GetParam() == Rights::read || generation() == "write") {
    EXPECT_NE(rdma_qp_of(rig.acceptor).number, known.number);
    EXPECT_NE(static_cast<efa::Port&>(*other).address().number, known.number);
  }
  ASSERT_EQ(used.post(7), pmd::CopyState::posted);
  rig.connector.mode = rig.acceptor.mode = Host::Mode::polling;
  rig.until("both ends to close", [&] { return used.link.near.closed && used.link.far.closed; });
  EXPECT_TRUE(used.link.near.cookies.empty());
  EXPECT_TRUE(used.untouched());
}

TEST_P(Copies, AFenceStopsAPeerThatKnowsOnlyAnEarlierQueuePair) {
  const Used used(rig, page);
  rig.connector.mode = Host::Mode::stopped;
  efa::RdmaQp& rdma_qp = *static_cast<efa::Port&>(*rig.acceptor.port).rdma_qp();
  efa::RdmaQp::Access(rdma_qp).replace();
  efa::RdmaQp::Access(rdma_qp).replace();
  used.link.far.lane->gate()->fence();
  ASSERT_EQ(used.post(7), pmd::CopyState::posted);
  rig.connector.mode = Host::Mode::polling;
  rig.until("both ends to close", [&] { return used.link.near.closed && used.link.far.closed; });
  EXPECT_TRUE(used.untouched());
}

TEST_P(Copies, AFenceLeavesThePortsOtherLanesAlone) {
  const Used other(rig, 256 * kib);
  for (int round = 0; round < 3; ++round) {
    const Used fenced(rig, page);
    rig.until("room", [&] { return other.post(7) == pmd::CopyState::posted; });
    const efa::QueueAddress before = rdma_qp_of(rig.acceptor);
    fenced.link.far.lane->gate()->fence();
    EXPECT_NE(rdma_qp_of(rig.acceptor), before);
    rig.until("the copy, and the fenced lane's end",
              [&] { return !other.link.near.cookies.empty() && fenced.link.near.closed; });
    other.link.near.cookies.clear();
    ASSERT_TRUE(run(rig, other.link.near, GetParam(), other.whole()));
  }
  EXPECT_TRUE(other.local.text() == other.remote.text());
  EXPECT_FALSE(other.link.far.closed);
}

TEST_P(Copies, AFenceAtTheInitiatorRepeatsReadsAndEndsWritesWithoutBlame) {
  const Used used(rig, page);
  {
    const Cut cut("efa_1");
    ASSERT_EQ(used.post(7), pmd::CopyState::posted);
    efa::RdmaQp::Access(*static_cast<efa::Port&>(*rig.connector.port).rdma_qp()).replace();
  }
  rig.until("an end", [&] { return used.link.near.closed || !used.link.near.cookies.empty(); });
  if (GetParam() == Rights::write && generation() == "write") {
    rig.until("the far end", [&] { return used.link.far.closed.has_value(); });
    EXPECT_EQ(used.link.near.closed.value().code(), Errc::closed);
    EXPECT_EQ(used.link.far.closed->code(), Errc::closed);
  } else {
    EXPECT_FALSE(used.link.near.closed);
    EXPECT_TRUE(used.local.text() == used.remote.text());
  }
}

TEST_P(Copies, ClosingOnACutDeviceReplacesBothRdmaQps) {
  const Used used(rig, page);
  const efa::QueueAddress near_rdma_qp = rdma_qp_of(rig.connector);
  const efa::QueueAddress far_rdma_qp = rdma_qp_of(rig.acceptor);
  const bool pulled = GetParam() == Rights::write && generation() != "write";
  {
    const Cut cut("efa_1");
    ASSERT_EQ(used.post(7), pmd::CopyState::posted);
    used.link.near.lane->close();
    used.link.far.lane->close();
    rig.until("both ends to close", [&] { return used.link.near.closed && used.link.far.closed; });
  }
  EXPECT_NE(rdma_qp_of(rig.connector), near_rdma_qp);
  EXPECT_EQ(rdma_qp_of(rig.acceptor) == far_rdma_qp, pulled);
  // The same ports serve a new lane, by which time anything late has had its chance.
  const Used next(rig, page);
  EXPECT_TRUE(used.untouched());
}

TEST_P(Copies, ThePeersFinSparesTheRdmaQp) {
  const Used used(rig, page);
  const efa::QueueAddress near_rdma_qp = rdma_qp_of(rig.connector);
  const efa::QueueAddress far_rdma_qp = rdma_qp_of(rig.acceptor);
  used.link.near.lane->close();
  // With the workers' clocks stopped, so that neither runs out of patience.
  const Deadline now = Clock::now();
  rig.connector.mode = rig.acceptor.mode = Host::Mode::stopped;
  rig.until("both ends to close", [&] {
    rig.connector.port->poll(now);
    rig.acceptor.port->poll(now);
    return used.link.near.closed && used.link.far.closed;
  });
  EXPECT_EQ(rdma_qp_of(rig.connector), near_rdma_qp);
  EXPECT_EQ(rdma_qp_of(rig.acceptor), far_rdma_qp);
}

TEST_P(Copies, ADeregisteredTargetIsABadKey) {
  Used used(rig, page);
  used.remote.deregister();
  EXPECT_FALSE(run(rig, used.link.near, GetParam(), used.whole()));
  rig.until("the far end to close", [&] { return used.link.far.closed.has_value(); });
  EXPECT_EQ(used.link.near.closed.value().code(), Errc::bad_key);
  EXPECT_EQ(used.link.far.closed->code(), Errc::closed);
  EXPECT_TRUE(used.untouched());
}

TEST_P(Copies, DeregisteredLocalMemoryFailsOnlyItsOwnLane) {
  const Used used(rig, page);
  const Used other(rig, page);
  // An older batch, which the failure may overtake, is not the one to blame.
  Memory gone(rig.connector, pattern(3, page));
  gone.deregister();
  ASSERT_EQ(used.post(7), pmd::CopyState::posted);
  const std::array doomed{gone.copy(0, used.import, 0, 1)};
  pmd::Lane& lane = *used.link.near.lane;
  ASSERT_EQ(GetParam() == Rights::read ? lane.read(doomed, 8) : lane.write(doomed, 8),
            pmd::CopyState::posted);
  rig.until("the lane to close", [&] { return used.link.near.closed.has_value(); });
  EXPECT_EQ(used.link.near.closed->code(), Errc::mapping_failed);
  EXPECT_EQ(used.link.near.batch_at_fault, 8U);
  EXPECT_TRUE(run(rig, other.link.near, GetParam(), other.whole()));
}

TEST_P(Copies, MoreThanTheRdmaQpHoldsWaitTheirTurn) {
  constexpr std::uint64_t batches = 40;
  const Used used(rig, batches * pmd::max_copies);
  for (std::uint64_t batch = 0; batch < batches; ++batch) {
    std::vector<pmd::Copy> copies;
    for (std::size_t at = batch * pmd::max_copies; copies.size() < pmd::max_copies; ++at) {
      copies.push_back(used.local.copy(at, used.import, at, 1));
    }
    pmd::Lane& lane = *used.link.near.lane;
    rig.until("room", [&] {
      return (GetParam() == Rights::read ? lane.read(copies, batch) : lane.write(copies, batch)) ==
             pmd::CopyState::posted;
    });
  }
  rig.until("every batch", [&] { return used.link.near.cookies.size() == batches; });
  EXPECT_EQ(std::set(used.link.near.cookies.begin(), used.link.near.cookies.end()).size(), batches);
  EXPECT_TRUE(used.local.text() == used.remote.text());
}

TEST(Writes, CannotReachMemoryThatWasShownOnlyForReading) {
  APPLIES_IF(has_rdma());
  Rig rig(between("efa_0", "efa_1"));
  const Link link = rig.link();
  const Memory local(rig.connector, pattern(1, page));
  Memory remote(rig.acceptor, pattern(2, page), Rights::read);
  const auto import = remote.share(link, Memory::Kind::plain, Rights::read).value();
  EXPECT_FALSE(run(rig, link.near, Rights::write, {local.copy(0, import, 0, page)}));
  EXPECT_EQ(link.near.closed.value().code(), Errc::bad_key);
  EXPECT_TRUE(remote.text() == pattern(2, page));
}

TEST(Frames, AreRepeatedUntilAStoppedReceiverHasRoom) {
  Rig rig(between("efa_0", "efa_1"));
  const Link link = rig.link();
  const std::uint64_t before = counter("efa_0", "10");
  rig.acceptor.mode = Host::Mode::stopped;
  std::size_t count = 0;
  rig.until("the device to give up on a frame", [&] {
    while (link.near.try_send(std::to_string(count))) {
      ++count;
    }
    return count > verbs::first_receive_buffers && counter("efa_0", "10") > before;
  });
  rig.acceptor.mode = Host::Mode::polling;
  for (std::size_t index = 0; index < count; ++index) {
    ASSERT_TRUE(rig.receives(link.far, std::to_string(index)));
  }
  EXPECT_TRUE(link.far.frames.empty());
}

TEST(Frames, ToACutDeviceEndTheLaneWithTheLikelyCause) {
  Rig rig(between("efa_0", "efa_1"));
  const Link link = rig.link();
  const Cut cut("efa_1");
  rig.send(link.near, "lost");
  rig.until("the lane to fail", [&] { return link.near.closed.has_value(); });
  EXPECT_EQ(link.near.closed->code(), Errc::unreachable);
  EXPECT_THAT(link.near.closed->message(), HasSubstr("security group"));
}

TEST(Frames, FromAnEarlierLaneAreDropped) {
  Rig rig(between("efa_0", "efa_1"));
  const Link old = rig.link();
  rig.connector.mode = Host::Mode::stopped;
  old.far.lane->close();
  rig.until("the far end to close", [&] { return old.far.closed.has_value(); });
  End& near = rig.connector.attach(must(rig.connect()).lane);
  End& far = rig.acceptor.attach(rig.take_accepted());
  const std::uint64_t before = counter("efa_1", "receives");
  ASSERT_TRUE(old.near.try_send("stale"));
  rig.until("it to arrive", [&] { return counter("efa_1", "receives") > before; });
  rig.connector.mode = Host::Mode::polling;
  rig.send(near, "fresh");
  EXPECT_EQ(rig.receive(far), "fresh");
  rig.idle_for(1s);
  EXPECT_TRUE(far.frames.empty());
  EXPECT_TRUE(old.far.frames.empty());
  EXPECT_EQ(rig.acceptor.port->stray_frames(), 1);
}

}  // namespace
}  // namespace railyard::test
