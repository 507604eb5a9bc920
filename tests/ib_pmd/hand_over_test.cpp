// Giving cached paths to the kernel's rdma_cm, in the guest of tools/vmrun. Soft-RoCE has no
// InfiniBand link layer, so the end that connects is told that it has one. The kernel takes the
// record all the same, and uses its GIDs and its MTU; its LIDs mean nothing there.

#include "ib_pmd/connect.hpp"
#include "ib_pmd/guest_fault.hpp"
#include "ib_pmd/lane.hpp"
#include "ib_pmd/port.hpp"
#include "ib_pmd/rail.hpp"
#include "pmd/rig.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

/// Less than the port's, so that a queue pair shows where its path came from.
constexpr ibv_mtu cached_mtu = IBV_MTU_512;

class ScriptedRecords final : public path_cache::PathRecords {
 public:
  Result<PathRecord> find(const Gid& source, const Gid& destination,
                          std::uint16_t /*pkey*/) override {
    asked.push_back({.sgid = source, .dgid = destination});
    if (asked.size() <= lookups_while_filling) {
      return Error(Errc::try_again);
    }
    PathRecord path = asked.back();
    path.pkey = 0xffff;
    path.mtu = 512;
    path.rate = IBV_RATE_10_GBPS;
    path.lifetime = 16;
    path.hop_limit = 64;
    return has_path ? Result<PathRecord>(path) : Error(Errc::unreachable);
  }
  void report_failure(const PathRecord& path) override { failed.push_back(path); }
  void on_port_event(std::string port) override { events.push_back(std::move(port)); }

  bool has_path = true;
  std::size_t lookups_while_filling = 0;
  std::vector<PathRecord> asked;
  std::vector<PathRecord> failed;
  std::vector<std::string> events;
};

class IbHandOver : public testing::Test {
 protected:
  IbHandOver() {
    rig.connector.context.state<ib::Hooks>().path_records = records.get();
    local->address = {.interface = "r1a", .ip = SocketAddress::parse("10.1.0.1"), .gid_index = 1};
    events = rig.loop->watch(local->channel->fd(), EPOLLIN,
                             [this](std::uint32_t) { std::ignore = local->channel->dispatch(); });
  }

  void begin() {
    const auto listener = ib::Metadata::decode(rig.acceptor.rail->describe().metadata).value();
    result.reset();
    attempt = handshakes.connect(
        rig.connector.port, {}, as_bytes("ticket"),
        [this](Result<pmd::Connection> end) { result.emplace(std::move(end)); },
        [&](pmd::Request& request) {
          return ib::add_rc_carrier(request, *local,
                                    SocketAddress::parse("10.1.0.2", listener.port).value());
        });
  }

  Result<pmd::Connection> connect() {
    begin();
    rig.until("the end of the attempt", [&] { return result.has_value(); });
    return std::move(*result);
  }

  /// Connects, and sends a frame across.
  End& link() {
    End& near = rig.connector.attach(must(connect()).lane);
    End& far = rig.acceptor.attach(rig.take_accepted());
    rig.send(near, "across");
    EXPECT_EQ(rig.receive(far), "across");
    return near;
  }

  void while_cut(const std::function<void()>& steps) {
    {
      const Fault cable("ip link set s1b down", "ip link set s1b up");
      rig.until("the rail to go down", [&] { return !rig.acceptor.rail->describe().up; });
      steps();
    }
    rig.until("the rail to come up", [&] { return rig.acceptor.rail->describe().up; });
  }

  ib::SrqGroup& rc_srq_group() {
    return *must(static_cast<ib::Port&>(*rig.connector.port).srq_group(ib::Transport::rc));
  }

  static ibv_mtu mtu_of(const End& end) {
    ibv_qp_attr got{};
    ibv_qp_init_attr ignored{};
    ibv_qp* const pair = static_cast<ib::Lane*>(end.lane)->qp().pair().get();
    EXPECT_EQ(ibv_query_qp(pair, &got, IBV_QP_PATH_MTU, &ignored), 0);
    return got.path_mtu;
  }

  std::shared_ptr<ScriptedRecords> records = std::make_shared<ScriptedRecords>();
  Rig rig{{.open_rails = ib::open_rails,
           .connector_net = "o2ib0(rxe1a)",
           .acceptor_net = "o2ib0(rxe1b)",
           .slow = true}};
  std::shared_ptr<ib::LocalEnd> local{
      new ib::LocalEnd{.context = rig.connector.context,
                       .device = rc_srq_group().queues()->device,
                       .port_number = 1,
                       .settings = {},
                       .channel = must(verbs::CmChannel::create())}};
  pmd::Handshakes handshakes{*rig.connector.rail, rig.connector.context};
  Subscription events;
  std::optional<Result<pmd::Connection>> result;
  std::unique_ptr<pmd::Attempt> attempt;
};

TEST_F(IbHandOver, ACachedRecordReplacesRouteResolutionOnceTheCacheHasFilled) {
  records->lookups_while_filling = 3;
  EXPECT_EQ(mtu_of(link()), cached_mtu);
  ASSERT_EQ(records->asked.size(), 4);
  EXPECT_EQ(records->asked[0].sgid.to_string(), "::ffff:10.1.0.1");
  EXPECT_EQ(records->asked[0].dgid.to_string(), "::ffff:10.1.0.2");
  attempt.reset();
  EXPECT_THAT(records->failed, testing::IsEmpty());
}

TEST_F(IbHandOver, AMissOrACacheThatNeverFillsFallsBack) {
  records->has_path = false;
  EXPECT_GT(mtu_of(link()), cached_mtu);
  records->lookups_while_filling = SIZE_MAX;
  rig.connector.context.connect_timeout = std::chrono::seconds(1);
  EXPECT_GT(mtu_of(link()), cached_mtu);
}

TEST_F(IbHandOver, RoceAndATrafficClassDoNotUseTheCache) {
  EXPECT_GT(mtu_of(rig.link().near), cached_mtu);
  local->settings.tclass = 104;
  EXPECT_GT(mtu_of(link()), cached_mtu);
  EXPECT_THAT(records->asked, testing::IsEmpty());
}

TEST_F(IbHandOver, SilenceCountsAgainstThePathAndARefusalDoesNot) {
  bool gives_up = false;
  rig.acceptor.context.admit = [&](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
    if (gives_up) {
      attempt.reset();
    }
    return Error(Errc::rejected);
  };
  EXPECT_THAT(connect(), FailsWith(Errc::rejected));
  EXPECT_THAT(records->failed, testing::IsEmpty());
  gives_up = true;
  begin();
  rig.until("the attempt to be given up", [&] { return !attempt; });
  ASSERT_EQ(records->failed.size(), 1);
  EXPECT_EQ(records->failed[0].dgid.to_string(), "::ffff:10.1.0.2");
}

TEST_F(IbHandOver, ALaneThatStopsAnsweringCountsAgainstItsPathAndOneThatClosesDoesNot) {
  const End& closing = link();
  rig.acceptor.ends.back().lane->close();
  rig.until("the lane to close", [&] { return closing.closed.has_value(); });
  EXPECT_THAT(records->failed, testing::IsEmpty());

  local->settings.timeout = 15;
  local->settings.retry_count = 2;
  End& near = link();
  while_cut([&] {
    rig.send(near, "lost");
    rig.until("the lane to fail", [&] { return near.closed.has_value(); });
  });
  EXPECT_EQ(records->failed.size(), 1);
}

TEST_F(IbHandOver, ARailPassesItsPortsEventsOn) {
  rig.acceptor.context.state<ib::Hooks>().path_records = records.get();
  while_cut([&] { rig.until("the port's event", [&] { return !records->events.empty(); }); });
  EXPECT_THAT(records->events, testing::Each("rxe1b:1"));
}

}  // namespace
}  // namespace railyard::test
