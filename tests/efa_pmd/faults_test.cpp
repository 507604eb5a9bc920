// A network that pauses, a device that is removed, and peers that outlast their lanes.

#include "efa_pmd/devices.hpp"
#include "efa_pmd/port.hpp"
#include "efa_pmd/quarantine.hpp"
#include "pmd/memory.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

TEST(Pauses, ThatLoseNothingCostNoLaneAndNoQueuePair) {
  Rig rig(between("efa_0", "efa_1"));
  const Link link = rig.link();
  const Memory local(rig.connector, pattern(1, 4096));
  Memory remote(rig.acceptor, pattern(2, 4096));
  const auto import = remote.share(link, Memory::Kind::plain, Rights::write);
  ASSERT_TRUE(!import || run(rig, link.near, Rights::write, {local.copy(0, *import, 0, 1)}));
  const auto queue_pairs = [] {
    return counter("efa_0", "qps_created") + counter("efa_1", "qps_created");
  };
  const std::uint64_t before = queue_pairs();

  control("--pause efa_1 --for 500");
  rig.send(link.near, "held back");
  EXPECT_FALSE(link.near.lane->is_cut());
  if (import) {
    EXPECT_TRUE(run(rig, link.near, Rights::write, {local.copy(0, *import, 0, 4096)}));
    EXPECT_TRUE(remote.text() == local.text());
  }
  EXPECT_TRUE(rig.receives(link.far, "held back"));
  rig.send(link.far, "and back");
  EXPECT_TRUE(rig.receives(link.near, "and back"));
  EXPECT_FALSE(link.near.closed || link.far.closed);
  EXPECT_EQ(queue_pairs(), before);
}

TEST(Removal, EndsTheRailWhichLetsGoOfTheDeviceAndOpensAgain) {
  {
    Rig rig(between("efa_7", "efa_1"));
    Host& host = rig.connector;
    bool told = false;
    host.context.on_change = [&told] { told = true; };
    const Link link = rig.link();
    std::optional<Memory> local(std::in_place, host, pattern(1, 4096));
    Memory remote(rig.acceptor, pattern(2, 4096));
    const auto import = remote.share(link, Memory::Kind::plain, Rights::read);
    ASSERT_TRUE(!import || run(rig, link.near, Rights::read, {local->copy(0, *import, 0, 1)}));
    EXPECT_FALSE(host.rail->is_defunct());

    control("--remove efa_7");
    ASSERT_TRUE(link.near.try_send("never completes"));
    if (import) {
      const std::array one{local->copy(0, *import, 0, 4096)};
      ASSERT_EQ(link.near.lane->read(one, 0), pmd::CopyState::posted);
    }
    host.mode = host.port->fd() >= 0 ? Host::Mode::sleepy : Host::Mode::polling;
    rig.until("the rail and the lane to end", [&] { return told && link.near.closed; });
    EXPECT_TRUE(host.rail->is_defunct());
    EXPECT_FALSE(host.rail->describe().up);
    EXPECT_THAT(Status(*link.near.closed), FailsWith(Errc::no_device, "reset or removed"));
    EXPECT_THAT(rig.connect(), FailsWith(Errc::no_device, "efa_7"));
    EXPECT_THAT(host.rail->open_port({}), FailsWith(Errc::no_device, "efa_7"));
    if (const auto registrar = host.rail->registrar()) {
      Buffer bytes(1);
      EXPECT_THAT(registrar->register_memory(bytes, Rights::read), FailsWith(Errc::no_device, ""));
    }
    rig.until("the worker to rest", [&] { return host.port->fd() < 0 || host.asleep(); });

    local.reset();
    host.rail.reset();
    host.port.reset();
    const Deadline patience = after(60s);
    while (!host.context.leftovers.empty() && Clock::now() < patience) {
      rig.loop->run_once(10ms);
    }
    // As the kernel does, the model adds the device only once nothing holds the old one open.
    control("--add efa_7");
  }
  Rig rig(between("efa_7", "efa_1"));
  const Link link = rig.link();
  rig.send(link.far, "welcome back");
  EXPECT_TRUE(rig.receives(link.near, "welcome back"));
}

/// A manager with nothing above it but a quarantine.
class Quarantined : public testing::Test {
 protected:
  /// Gives what expires when the quarantine lets go.
  std::weak_ptr<const void> add(const efa::Metadata& peer, std::uint32_t token = 0) {
    efa::Reservation reservation = own->reserved_numbers.reserve(1);
    std::weak_ptr<const void> held = reservation;
    quarantine.add(peer, token, std::move(reservation));
    return held;
  }
  [[nodiscard]] efa::Metadata acceptor() const {
    return load<efa::Metadata>(rig.acceptor.rail->describe().metadata.data());
  }
  void wait(Duration time) {
    const Deadline end = rig.loop->now() + time;
    rig.until("time to pass", [&] { return rig.loop->now() >= end; });
  }

  Rig rig{between("efa_0", "efa_1")};
  std::shared_ptr<const efa::Nic> own = nic(2);
  efa::AddressHandleTable handles{*rig.loop, own, UINT_MAX};
  efa::ControlChannels channels{*rig.loop, own,
                                handles,   must(efa::ManagerQp::open_queue(own)),
                                {5s},      [](auto, auto, auto) {}};
  efa::Quarantine quarantine{*rig.loop, channels, 4s};
};

TEST_F(Quarantined, ANumberIsFreedOnceTheLaneOrItsProcessHasGone) {
  const Link link = rig.link();
  const auto open = add(acceptor(), static_cast<efa::Lane*>(link.far.lane)->token());
  const auto closed = add(acceptor(), 1);
  const auto restarted = add({acceptor().manager, acceptor().incarnation + 2});
  const auto exited = add({{acceptor().manager.gid, {efa::manager_qkey, 999}}, 1});
  rig.until("three answers",
            [&] { return closed.expired() && restarted.expired() && exited.expired(); });
  EXPECT_FALSE(open.expired());
  link.far.lane->close();
  rig.until("the fourth", [&] { return open.expired(); });
}

using Lingering = Quarantined;

TEST_F(Lingering, ASilentDeviceIsGivenUpButAStoppedProcessIsNot) {
  const auto other = nic(3);
  const auto unread = must(efa::ManagerQp::open_queue(other));
  const auto stopped = add({{other->gid, unread.srd->address()}, 1});
  const Cut cut("efa_1");
  const auto silent = add(acceptor());
  rig.until("the silent one to go", [&] { return silent.expired(); });
  wait(4s);
  EXPECT_FALSE(stopped.expired());
}

TEST_F(Lingering, AnIdleLaneForgetsTheNumberAndAsksAgain) {
  const Link link = rig.link();
  const Memory local(rig.connector, pattern(1, 8));
  Memory remote(rig.acceptor, pattern(2, 8));
  const auto import = remote.share(link, Memory::Kind::plain, Rights::read).value();
  ASSERT_TRUE(run(rig, link.near, Rights::read, {local.copy(0, import, 0, 1)}));
  efa::RdmaQp& rdma_qp = *static_cast<efa::Port&>(*rig.acceptor.port).rdma_qp();
  const std::uint32_t known = efa::RdmaQp::Access(rdma_qp).srd()->address().number;
  wait(20s);
  rig.until("the number to be used again", [&] {
    efa::RdmaQp::Access access(rdma_qp);
    access.replace();
    return access.srd()->address().number <= known;
  });
  EXPECT_TRUE(run(rig, link.near, Rights::read, {local.copy(0, import, 0, 8)}));
}

}  // namespace
}  // namespace railyard::test
