// The ib driver on Soft-RoCE, in the guest of tools/vmrun. Faults are injected on rail 1.

#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <future>

#include <fmt/core.h>

#include "base/units.hpp"
#include "ib_pmd/guest_fault.hpp"
#include "ib_pmd/port.hpp"
#include "ib_pmd/rail.hpp"
#include "lcore/eal.hpp"
#include "pmd/conformance.hpp"
#include "verbs/device.hpp"

namespace railyard::test {
namespace {

using testing::HasSubstr;

class Guest : public testing::Environment {
  void SetUp() override {
    ASSERT_THAT(verbs::list_devices(IBV_TRANSPORT_IB),
                testing::ElementsAre("rxe0a", "rxe0b", "rxe1a", "rxe1b"))
        << "run this under tools/vmrun";
    must(start_eal());
  }
};
const testing::Environment* const guest = testing::AddGlobalTestEnvironment(new Guest);

Driver between(std::string_view connector, std::string_view acceptor) {
  return {.open_rails = ib::open_rails,
          .connector_net = fmt::format("o2ib0({})", connector),
          .acceptor_net = fmt::format("o2ib0({})", acceptor),
          .features = rdma_features,
          .slow = true};
}

INSTANTIATE_TEST_SUITE_P(Ib, Conformance, testing::Values(between("rxe0a", "rxe0b")));

/// Takes root's exemption from the locked-memory limit away until it is destroyed.
class Unprivileged : Immovable {
 public:
  explicit Unprivileged(rlim_t locked_bytes) {
    constexpr uid_t nobody = 65534;
    EXPECT_EQ(::getrlimit(RLIMIT_MEMLOCK, &before_), 0);
    const rlimit limit{.rlim_cur = locked_bytes, .rlim_max = before_.rlim_max};
    EXPECT_EQ(::setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    EXPECT_EQ(::seteuid(nobody), 0);
  }
  ~Unprivileged() {
    EXPECT_EQ(::seteuid(0), 0);
    EXPECT_EQ(::setrlimit(RLIMIT_MEMLOCK, &before_), 0);
  }

 private:
  rlimit before_{};
};

auto open(Rig& rig, std::string_view net) {
  return ib::open_rails(must(parse_net_spec(net)).at(0), rig.connector.context);
}

const ib::Queues& queues_of(const Host& host) {
  return *must(static_cast<ib::Port&>(*host.port).srq_group(ib::Transport::rc))->queues();
}

Error await_close(Rig& rig, const End& end) {
  rig.until("the lane to close", [&] { return end.closed.has_value(); });
  return *end.closed;
}

/// Too long to go inline, but one packet, so that no failure can cut its receive short.
constexpr std::size_t buffered_size = 2000;

/// Sends as many frames as the lane gets buffers for.
std::size_t send_without_polling(End& from) {
  std::size_t count = 0;
  while (count < ib::send_queue_depth && from.try_send(pattern(count, buffered_size))) {
    ++count;
  }
  return count;
}

/// A lane that is not attached keeps its frames, so it takes one for each receive buffer. Only then
/// does the sender get enough of its own buffers back.
void expect_all_receive_buffers(Rig& rig) {
  End& near = rig.connector.attach(must(rig.connect()).lane);
  const std::size_t share = send_without_polling(near);
  for (std::size_t index = 0; index < queues_of(rig.acceptor).receive_buffers->most(); ++index) {
    rig.send(near, pattern(share + index, buffered_size));
  }
}

TEST(IbRail, IsNamedByDevicePortOrInterface) {
  Rig rig(between("rxe0a", "rxe0b"));
  for (const char* const net : {"o2ib3(rxe1b)", "o2ib3(rxe1b:1)", "o2ib3(r1b)"}) {
    const auto rails = must(open(rig, net));
    ASSERT_EQ(rails.size(), 1U);
    EXPECT_EQ(rails[0]->device(), "rxe1b:1");
    EXPECT_EQ(rails[0]->describe().nid.to_string(), "10.1.0.2@o2ib3");
  }
  EXPECT_EQ(must(open(rig, "o2ib")).size(), 4U);
  for (const char* const net : {"o2ib(mlx5_0)", "o2ib(rxe0a:2)", "o2ib(lo)"}) {
    EXPECT_THAT(open(rig, net), FailsWith(Errc::no_device, "has rxe0a:1 (r0a), rxe0b:1 (r0b)"));
  }
  EXPECT_THAT(open(rig, "o2ib(rxe0a;pkey=1)"), FailsWith(Errc::bad_config, "no partitions"));
}

TEST(IbRail, PrefersItsOwnSubnet) {
  Rig rig(between("rxe0a", "rxe0b"));
  const auto distance_to = [&](const pmd::Rail& peer) {
    return rig.connector.rail->distance_to(peer.describe(), rig.route()).value();
  };
  EXPECT_LT(distance_to(*rig.acceptor.rail), distance_to(*must(open(rig, "o2ib(rxe1b)")).at(0)));
}

TEST(IbRail, SettingsReachTheQueuePair) {
  Rig rig(between("rxe0a;timeout=19;retry_count=5;rnr_timer=3;tclass=104;gid_index=1",
                  "rxe0b;mtu=1024"));
  const Link link = rig.link();
  ibv_qp_attr got{};
  ibv_qp_init_attr ignored{};
  ASSERT_EQ(ibv_query_qp(static_cast<ib::Lane*>(link.near.lane)->qp().pair().get(), &got,
                         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                             IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MTU | IBV_QP_AV,
                         &ignored),
            0);
  EXPECT_EQ(got.timeout, 19);
  EXPECT_EQ(got.retry_cnt, 5);
  EXPECT_EQ(got.rnr_retry, 7);
  EXPECT_EQ(got.min_rnr_timer, 3);
  EXPECT_EQ(got.path_mtu, IBV_MTU_1024);
  EXPECT_EQ(got.ah_attr.grh.traffic_class, 104);
  rig.send(link.near, pattern(0, pmd::standard_frame_size));
  EXPECT_TRUE(rig.receive(link.far) == pattern(0, pmd::standard_frame_size));
}

TEST(IbRail, ConnectsToItsOwnDevice) {
  Rig rig(between("rxe0a", "rxe0a"));
  const Link link = rig.link();
  rig.send(link.far, "back");
  EXPECT_EQ(rig.receive(link.near), "back");
}

TEST(IbRail, PeerThatHasGoneIsUnreachable) {
  Rig rig(between("rxe0a", "rxe0b"));
  const pmd::RailInfo gone = rig.acceptor.rail->describe();
  rig.acceptor.rail.reset();
  rig.connector.context.connect_timeout = std::chrono::seconds(1);
  std::optional<Result<pmd::Connection>> result;
  const auto attempt = rig.connector.rail->connect(
      rig.connector.port, gone, rig.route(), as_bytes("ticket"),
      [&](Result<pmd::Connection> outcome) { result.emplace(std::move(outcome)); });
  rig.until("the end of the attempt", [&] { return result.has_value(); });
  EXPECT_THAT(*result, FailsWith(Errc::unreachable, "nothing accepts there"));
}

/// Connects as if the peer's port were a virtual function, on which rdma_cm does not listen.
Result<pmd::Connection> connect_over_discovery(Rig& rig) {
  pmd::RailInfo peer = rig.acceptor.rail->describe();
  ib::Metadata metadata = ib::Metadata::decode(peer.metadata).value();
  metadata.port = 0;
  peer.metadata = metadata.encode();
  std::optional<Result<pmd::Connection>> result;
  const auto attempt = rig.connector.rail->connect(
      rig.connector.port, peer, rig.route(), as_bytes("ticket"),
      [&](Result<pmd::Connection> outcome) { result.emplace(std::move(outcome)); });
  rig.until("the end of the attempt", [&] { return result.has_value(); });
  return std::move(*result);
}

TEST(IbRail, TakesTheSmallerMtuByRdmaCmAndOverDiscovery) {
  const Fault small_frames("ip link set r1b mtu 1500",
                           "ip link set r1b mtu $(cat /sys/class/net/r1a/mtu)");
  Rig rig(between("rxe1a", "rxe1b"));
  const std::string_view frame = pattern(0, pmd::standard_frame_size);
  for (const bool by_cm : {true, false}) {
    End& near =
        rig.connector.attach(must(by_cm ? rig.connect() : connect_over_discovery(rig)).lane);
    End& far = rig.acceptor.attach(rig.take_accepted());
    EXPECT_EQ(static_cast<ib::Lane*>(far.lane)->qp().id() != nullptr, by_cm);
    rig.send(near, frame);
    EXPECT_TRUE(rig.receive(far) == frame);
    rig.send(far, frame);
    EXPECT_TRUE(rig.receive(near) == frame);
  }
}

TEST(IbRail, DoesNotConnectOverDiscoveryToAnotherNetwork) {
  Rig rig(between("rxe0a", "rxe1b"));
  EXPECT_THAT(connect_over_discovery(rig), FailsWith(Errc::unreachable, "no packet reaches"));
  EXPECT_THAT(rig.tickets_shown, testing::IsEmpty());
}

/// Soft-RoCE raises no fatal event, and its removal waits until the device has been closed.
TEST(IbRail, LetsItsDeviceBeRemovedAndFindsItAgain) {
  std::future<int> removal;
  {
    Rig rig(between("rxe1a", "rxe1b"));
    const Link link = rig.link();
    removal = std::async(std::launch::async, std::system, "rdma link delete rxe1b");
    rig.until("the rail's end", [&] { return link.far.closed && rig.acceptor.rail->is_defunct(); });
  }
  // A node looks for the device in the same way, and that is when librdmacm lets go of it.
  Rig other(between("rxe0a", "rxe0b"));
  other.until("the removal", [&] {
    std::ignore = open(other, "o2ib(rxe1b)");
    return removal.wait_for(std::chrono::milliseconds(100)) == std::future_status::ready;
  });
  ASSERT_EQ(removal.get(), 0);
  ASSERT_EQ(std::system("rdma link add rxe1b type rxe netdev r1b"), 0);
  Rig rig(between("rxe1a", "rxe1b"));
  rig.until("the rail to come up", [&] { return rig.acceptor.rail->describe().up; });
  rig.link();
}

TEST(IbRail, FollowsItsPortDownAndUp) {
  Rig rig(between("rxe1a;timeout=15;retry_count=3", "rxe1b"));
  const Link link = rig.link();
  std::vector<bool> reported;
  rig.acceptor.context.on_change = [&] { reported.push_back(rig.acceptor.rail->describe().up); };
  {
    const Fault cable("ip link set s1b down", "ip link set s1b up");
    rig.until("the rail to go down", [&] { return !rig.acceptor.rail->describe().up; });
    EXPECT_THAT(await_close(rig, link.far).message(), HasSubstr("rxe1b:1 is down"));
    EXPECT_THAT(rig.connect(), FailsWith(Errc::unreachable, "not listening"));
    rig.send(link.near, "into the void");
    EXPECT_THAT(await_close(rig, link.near).message(), HasSubstr("stopped answering on rxe1a"));
  }
  rig.until("the rail to come up", [&] { return rig.acceptor.rail->describe().up; });
  EXPECT_THAT(reported, testing::ElementsAre(false, true));
  rig.link();
}

TEST(IbRail, ComesUpWhenItGetsItsAddress) {
  std::optional<Fault> no_address(std::in_place, "ip address del 10.1.0.2/24 dev r1b",
                                  "ip address add 10.1.0.2/24 dev r1b && "
                                  "ip route replace 10.1.0.1 dev r1b table 100");
  Rig rig(between("rxe1a", "rxe1b"));
  EXPECT_FALSE(rig.acceptor.rail->describe().up);
  EXPECT_NE(rig.acceptor.rail->registrar(), nullptr);
  no_address.reset();
  rig.until("the rail to come up", [&] { return rig.acceptor.rail->describe().up; });
  EXPECT_EQ(rig.acceptor.rail->describe().nid.address, "10.1.0.2");
  rig.link();
}

TEST(IbPort, RefusesLanesBeyondItsLimitUntilOneGoes) {
  Rig rig(between("rxe0a", "rxe0b;max_lanes=1"));
  const Link link = rig.link();
  EXPECT_THAT(rig.connect(), FailsWith(Errc::no_memory, "raise max_lanes"));
  link.near.lane->close();
  rig.until("the queue pair to go", [&] { return queues_of(rig.acceptor).lanes == 0; });
  rig.link();
}

TEST(IbPort, StalledLanesLeaveBuffersForAnother) {
  Rig rig(between("rxe0a", "rxe0b"));
  std::vector<Link> links;
  while (links.size() < 10) {
    links.push_back(rig.link());
  }
  send_without_polling(links.front().near);  // This makes the pool grow to its full size.
  rig.idle_for(std::chrono::seconds(1));
  for (const Link& link : links) {
    EXPECT_GT(send_without_polling(link.near), 0U);
  }
}

TEST(IbPort, FramesPrecedeThePeersClose) {
  Rig rig(between("rxe0a", "rxe0b"));
  End& near = rig.connector.attach(must(rig.connect()).lane);
  // Each frame of the second lot needs the buffer of one that has been acknowledged.
  const std::size_t count = send_without_polling(near);
  for (std::size_t index = 0; index < count; ++index) {
    rig.send(near, pattern(index, buffered_size));
  }
  near.lane->close();
  await_close(rig, near);
  auto lane = rig.take_accepted();
  rig.until("the disconnection", [&] { return static_cast<ib::Lane&>(*lane).qp().stopped(); });
  const End& far = rig.acceptor.attach(std::move(lane));
  EXPECT_EQ(await_close(rig, far).code(), Errc::peer_lost);
  EXPECT_GE(far.frames.size(), count);
}

TEST(IbPort, LeaksNothingOverManyLanes) {
  Rig rig(between("rxe0a", "rxe0b"));
  std::optional<std::size_t> share;
  for (int round = 0; round < 60; ++round) {
    End& near = rig.connector.attach(must(rig.connect()).lane);
    const std::size_t sent = send_without_polling(near);
    ASSERT_EQ(sent, share.value_or(sent)) << "send buffers were lost by round " << round;
    share = sent;
    if (round % 3 == 0) {
      rig.send(near, pattern(0, buffered_size));  // so some have arrived, and are kept
      rig.take_accepted().reset();
    } else {
      const End& far = rig.acceptor.attach(rig.take_accepted());
      (round % 3 == 1 ? near : far).lane->close();
    }
    rig.until("both queue pairs to go", [&] {
      return queues_of(rig.connector).lanes == 0 && queues_of(rig.acceptor).lanes == 0;
    });
  }
  expect_all_receive_buffers(rig);
}

TEST(IbPort, ReclaimsTheBuffersOfFramesThatWereCutShort) {
  Rig rig(between("rxe1a;retry_count=7", "rxe1b"));
  const Link busy = rig.link();
  const Link slow = rig.link();
  const std::array doomed = {rig.link(), rig.link(), rig.link()};
  const auto use_every_buffer_twice = [&] {
    for (std::size_t index = 0; index < 2UL * queues_of(rig.acceptor).receive_buffers->most();
         ++index) {
      rig.send(busy.near, pattern(index, 100));
      ASSERT_TRUE(rig.receive(busy.far) == pattern(index, 100));
    }
  };
  const std::string_view two_packets = pattern(1, 4096 + 1000);
  {
    const Fault second_packets(
        "nft 'add table ip cut; add chain ip cut c { type filter hook input priority 0; }; "
        "add rule ip cut c meta length 1000-1100 drop'",
        "nft delete table ip cut");
    for (const Link& link : doomed) {
      rig.send(link.near, two_packets);
    }
    rig.send(busy.near, "behind their first packets");
    rig.receive(busy.far);
    for (const Link& link : doomed) {
      link.far.lane->close();
      await_close(rig, link.far);
      await_close(rig, link.near);
      EXPECT_TRUE(link.far.frames.empty());
    }
    // A living lane's half frame must be left alone.
    rig.send(slow.near, two_packets);
    use_every_buffer_twice();
  }
  EXPECT_TRUE(rig.receive(slow.far) == two_packets);
  use_every_buffer_twice();
  expect_all_receive_buffers(rig);
}

TEST(IbPort, OutlivesItsRailAndTheLoop) {
  std::shared_ptr<pmd::Port> port;
  End end;
  {
    Rig rig(between("rxe0a", "rxe0b"));
    port = rig.connector.port;
    end.lane = &port->attach(must(rig.connect()).lane, end);
  }
  end.lane->close();
  for (const Deadline deadline = after(std::chrono::minutes(1));
       !end.closed && Clock::now() < deadline;) {
    port->poll(Clock::now());
  }
  EXPECT_TRUE(end.closed);
}

TEST(IbMemory, KeyUsedAfterDeregistrationClosesTheLane) {
  Rig rig(between("rxe0a", "rxe0b"));
  const Link link = rig.link();
  Buffer source(100, std::byte{1});
  Buffer target(100);
  const auto local = must(rig.connector.rail->registrar()->register_memory(source, Rights::none));
  auto remote = must(rig.acceptor.rail->registrar()->register_memory(target, Rights::write));
  const pmd::MemoryHandle handle = remote->handle();
  EXPECT_FALSE(link.far.lane->expose({.bytes = target, .rights = Rights::write}));
  const auto exposed =
      link.far.lane->expose({.bytes = target, .rights = Rights::write, .handle = &handle}).value();
  remote.reset();

  const pmd::Copy copy{source.data(), local->handle().local, exposed.address, exposed.key, 100};
  ASSERT_EQ(link.near.lane->write({&copy, 1}, 1), pmd::CopyState::posted);
  EXPECT_THAT(Status(await_close(rig, link.near)),
              FailsWith(Errc::bad_key, "after deregistration"));
  await_close(rig, link.far);
  EXPECT_TRUE(link.near.cookies.empty());
  EXPECT_EQ(target, Buffer(100));
}

TEST(IbMemory, ReadOnlyMemoryCanBeRegisteredOnlyForReading) {
  const Rig rig(between("rxe0a", "rxe0b"));
  const auto registrar = rig.connector.rail->registrar();
  static constexpr std::array<std::byte, 100> constant{std::byte{1}};
  const MutableBytes memory(const_cast<std::byte*>(constant.data()), constant.size());
  EXPECT_THAT(registrar->register_memory(memory, Rights::read), Succeeds());
  EXPECT_THAT(registrar->register_memory(memory, Rights::read_write),
              FailsWith(Errc::mapping_failed, "writable"));
}

TEST(IbMemory, LockedMemoryLimitIsExplained) {
  const Unprivileged user(4 * mib);  // first, since rdma_cm serves only the user who opened it
  const Rig rig(between("rxe0a", "rxe0b"));
  const auto registrar = rig.connector.rail->registrar();
  Buffer memory(8 * mib);  // besides the 1.5 MiB of the rig's ports
  const auto explained = [](const std::string& need) {
    return testing::AllOf(FailsWith(Errc::no_memory, "limit is " + format_size(4 * mib)),
                          FailsWith(Errc::no_memory, "needs at least " + need),
                          FailsWith(Errc::no_memory, "ulimit -l"));
  };
  EXPECT_THAT(registrar->register_memory(memory, Rights::read), explained("9.5"));
  const auto most =
      must(registrar->register_memory(std::span(memory).first(2 * mib), Rights::read));
  EXPECT_THAT(rig.connector.rail->open_port({.receive_credits = 500, .send_credits = 500}),
              explained("4."));
  EXPECT_THAT(registrar->register_memory(std::span(memory).first(kib), Rights::read), Succeeds());
}

}  // namespace
}  // namespace railyard::test
