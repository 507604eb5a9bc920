// Two nodes on several loopback rails, while those are changed and made to fail.

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "base/socket.hpp"
#include "node/rig.hpp"
#include "support/scratch.hpp"

namespace railyard::test {
namespace {

using Change = RailChange::Kind;
using testing::HasSubstr;

const std::string rail_0 = "127.0.0.1@tcp";
const std::string rail_1 = "127.0.0.2@tcp1";
const std::string two_rails = "tcp0(127.0.0.1),tcp1(127.0.0.2)";

/// Ends this process's connections to `host`, as a firewall might.
void reset_connections_to(std::string_view host) {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    // The copy stays what it is if another thread closes the descriptor.
    const Fd copy(::fcntl(std::stoi(entry.path().filename()), F_DUPFD_CLOEXEC, 0));
    if (SocketAddress::remote_of(copy).host() == host) {
      ::shutdown(copy.get(), SHUT_RDWR);
    }
  }
}

class Rails : public testing::Test {
 protected:
  void start(const std::string& net, Overrides settings = {}, const ConnectOptions& options = {}) {
    settings["net"] = net;
    server.emplace(settings);
    client.emplace(settings);
    session = must(client->worker.connect(server->node.address(), options));
    must(session.flush_and_wait(after(patience)));
    near = must(client->node.allocate(2 * mib));
    far = must(server->node.allocate(2 * mib));
  }
  void until(const std::function<bool()>& condition) {
    poll_until({&*client, &*server}, condition);
  }

  static NodeStatus::Rail rail_of(const End& end, const std::string& nid) {
    const auto rails = must(end.node.status()).rails;
    const auto found = std::ranges::find(rails, nid, &NodeStatus::Rail::nid);
    return found != rails.end() ? *found : NodeStatus::Rail();
  }
  static NodeStatus::Path path_of(const End& end, const std::string& nid) {
    const auto paths = must(end.node.status()).peers.at(0).paths;
    const auto found = std::ranges::find(paths, nid, &NodeStatus::Path::peer_nid);
    return found != paths.end() ? *found : NodeStatus::Path();
  }
  [[nodiscard]] std::uint64_t sent_on(const std::string& nid) const {
    return rail_of(*client, nid).tx_bytes;
  }

  /// One of every kind of operation, with `meanwhile` while they are under way. All must succeed.
  void exchange(const std::function<void()>& meanwhile = [] {}) {
    const std::vector<Data> messages = {pattern(8, ++seed_), pattern(300 * kib, ++seed_),
                                        pattern(40 * kib, ++seed_), pattern(100, ++seed_)};
    const Data put = pattern(mib, ++seed_);
    const Data got = pattern(mib, ++seed_);
    std::ranges::copy(put, near.bytes().begin());
    std::ranges::copy(got, far.bytes().begin() + mib);
    const Key key = far.key();
    std::array<Ending, 4> endings;
    for (const Data& message : messages) {
      must(session.send(inbox, message));
    }
    must(session.put({&near, 0, &key, 0, mib}, {endings[0].callback()}));
    must(session.get({&near, mib, &key, mib, mib}, {endings[1].callback()}));
    must(session.call(echo, messages[1], endings[2].reply_handler()));
    must(session.flush({endings[3].callback()}));
    meanwhile();
    for (const Ending& ending : endings) {
      until([&] { return ending.status.has_value(); });
      must(ending.status.value());
    }
    EXPECT_TRUE(std::exchange(server->received, {}) == messages);
    EXPECT_TRUE(same(endings[2].reply, messages[1]));
    EXPECT_TRUE(same(far.bytes().first(mib), put));
    EXPECT_TRUE(same(near.bytes().subspan(mib), got));
  }
  void exchange_until(const std::function<bool()>& condition) {
    until([&] {
      exchange();
      return condition();
    });
  }
  void exchange_until_it_carries(const std::string& nid) {
    exchange_until([&, before = sent_on(nid)] { return sent_on(nid) > before + mib; });
  }

  void TearDown() override {
    for (std::optional<End>* const end : {&client, &server}) {
      if (end->has_value()) {
        if (HasFailure()) {
          ADD_FAILURE() << to_json(must((*end)->node.status()));
        }
        EXPECT_EQ((*end)->counters().protocol_errors, 0);
        std::ignore = (*end)->node.shutdown(Clock::now());
      }
    }
  }

  std::optional<End> server;
  std::optional<End> client;
  Session session;
  Region near;
  Region far;

 private:
  std::uint64_t seed_ = 0;
};

TEST_F(Rails, LargeTransfersUseBothAndSmallMessagesOne) {
  start(two_rails);
  exchange_until_it_carries(rail_0);
  exchange_until_it_carries(rail_1);
  // A stall of this machine can make a lane suspect, and move the messages.
  until([&] {
    const std::array before = {sent_on(rail_0), sent_on(rail_1)};
    for (int count = 0; count < 20; ++count) {
      must(session.call_and_wait(echo, pattern(kib, 1)));
    }
    return std::min(sent_on(rail_0) - before[0], sent_on(rail_1) - before[1]) < kib;
  });
}

TEST_F(Rails, SessionsTakeTurnsAtEqualRails) {
  start(two_rails);
  const Session other = must(client->worker.connect(server->node.address()));
  until([&] { return client->counters().lanes == 4 && server->counters().lanes == 4; });
  until([&] { return other.info().local_nid != session.info().local_nid; });
}

TEST_F(Rails, AWorsePriorityStandsByUntilItIsChanged) {
  start("tcp0(127.0.0.1;priority=1),tcp1(127.0.0.2)");
  until([&] { return path_of(*client, rail_0).state == "standby"; });
  EXPECT_THAT(path_of(*client, rail_0).reason, HasSubstr("priority"));
  EXPECT_EQ(path_of(*client, rail_1).state, "active");
  // The peer's priority counts as much as our own.
  must(server->node.change_rails({Change::set_priority, "tcp1", 5}));
  until([&] { return path_of(*client, rail_1).state == "standby"; });
  exchange_until_it_carries(rail_0);
  until([&] { return session.info().local_nid == rail_0; });
}

TEST_F(Rails, SilenceOnEachInTurnLosesNothing) {
  start(two_rails);
  for (End* const end : {&*client, &*server}) {
    for (const std::string& nid : {rail_0, rail_1}) {
      exchange_until_it_carries(nid);
      exchange([&] { must(end->node.change_rails({Change::drop, nid})); });
      exchange_until([&] { return path_of(*client, nid).state == "failed"; });
      EXPECT_LT(rail_of(*client, nid).health, 700);
      must(end->node.change_rails({Change::clear, "all"}));
      until([&] { return rail_of(*client, nid).health == 1000; });
    }
  }
  EXPECT_GT(client->counters().replayed_frames, 0);
  EXPECT_GT(client->counters().failovers, 0);
}

TEST_F(Rails, LossAndDelayOnTheOnlyRailLoseNothing) {
  for (const std::string net : {"tcp0(lo)", "shm"}) {
    start(net);
    must(client->node.change_rails({.kind = Change::drop, .rails = "all", .share = 0.2}));
    must(server->node.change_rails({.kind = Change::delay, .rails = "all", .delay = 1ms}));
    EXPECT_EQ(must(client->node.status()).rails.at(0).fault, "drops 20% of frames");
    exchange_until([&] { return client->counters().replayed_frames > 10; });
    exchange([&] { must(server->node.change_rails({Change::clear, "all"})); });
    EXPECT_EQ(server->counters().protocol_errors, 0);
  }
}

TEST_F(Rails, OneResetCostsNoHealthButRepeatedOnesDo) {
  start(two_rails);
  const auto lane_of = [](const End& end) {
    const auto lanes = must(end.node.status()).lanes;
    const auto found = std::ranges::find(lanes, rail_1, &NodeStatus::Lane::local_nid);
    return found != lanes.end() ? *found : NodeStatus::Lane();
  };
  const auto health_after_a_reset = [&] {
    until([&] { return lane_of(*client).state == "up" && lane_of(*server).state == "up"; });
    const auto id = lane_of(*client).id;
    reset_connections_to("127.0.0.2");
    until([&] { return lane_of(*client).id != id; });
    return path_of(*client, rail_1).health;
  };
  EXPECT_EQ(health_after_a_reset(), 1000);
  until([&] { return health_after_a_reset() < 1000; });
  exchange_until_it_carries(rail_1);
}

TEST_F(Rails, AFailedRailIsDownAtOnceAndThePeerLearns) {
  start(two_rails);
  exchange_until_it_carries(rail_1);
  exchange([&] { must(server->node.change_rails({Change::fail, "127.0.0.2"})); });
  EXPECT_EQ(rail_of(*server, rail_1).state, "down");
  EXPECT_EQ(rail_of(*server, rail_1).health, 0);
  until([&] { return path_of(*client, rail_1).reason == "the peer's rail is down"; });
  must(server->node.change_rails({.kind = Change::fail, .rails = rail_1, .duration = 1ms}));
  exchange_until_it_carries(rail_1);
}

TEST_F(Rails, WithEveryRailDownTheSessionWaitsAndResumes) {
  start(two_rails);
  exchange([&] {
    must(client->node.change_rails({Change::fail, "all"}));
    until([&] { return client->counters().lanes == 0 && server->counters().lanes == 0; });
    must(client->node.change_rails({Change::clear, "all"}));
  });
}

TEST_F(Rails, WithEveryRailDownForPeerTimeoutItEndsAndSaysWhy) {
  start(two_rails, {{"peer-timeout", "2s"}});
  must(client->node.change_rails({Change::fail, "all"}));
  until([&] { return client->counters().lanes == 0; });
  EXPECT_THAT(session.flush_and_wait(after(patience)),
              FailsWith(Errc::peer_lost, "this node's rail is down"));
}

TEST_F(Rails, ItSaysWhyThoughThePeerGivesUpFirst) {
  start(two_rails, {{"peer-timeout", "1s"}});
  must(client->node.change_rails({Change::fail, "all"}));
  until([&] { return client->counters().lanes + server->counters().lanes == 0; });
  Ending peers;
  must(server->latest.flush({peers.callback()}));
  server->worker.poll();
  const Status ours = session.flush_and_wait(after(patience));
  EXPECT_THAT(ours, FailsWith(Errc::peer_lost, "this node's rail is down"));
  until([&] { return peers.status.has_value(); });
}

TEST_F(Rails, AWaitForAnUnpolledPeerStillEndsWhenItsLanesGo) {
  start("tcp0(lo)", {{"peer-timeout", "1s"}});
  const auto alone_until = [&](const std::function<bool()>& done) { poll_until({&*client}, done); };
  // By name, since the node's own call would poll both workers.
  const std::string name = client->node.name();
  Ending flush;
  must(session.flush({flush.callback()}));
  must(change_rails(name, {Change::fail, "all"}));
  alone_until([&] { return client->counters().lanes == 0; });
  must(change_rails(name, {Change::clear, "all"}));
  alone_until([end = after(3s)] { return Clock::now() > end; });
  EXPECT_FALSE(flush.status) << "a lane has connected, and only waits for the peer's worker";
  must(change_rails(name, {Change::fail, "all"}));
  alone_until([&] { return flush.status.has_value(); });
  EXPECT_THAT(flush.status.value(), FailsWith(Errc::peer_lost, "no rail has reached"));
}

TEST_F(Rails, ANewSessionWaitsAMomentForALinkToComeUp) {
  start("tcp0(lo)");
  must(client->node.change_rails({.kind = Change::fail, .rails = "all", .duration = 300ms}));
  must(must(client->worker.connect(server->node.address())).flush_and_wait(after(patience)));
}

TEST_F(Rails, AForcedScoreRecoversOnItsPathsToo) {
  start(two_rails);
  must(client->node.change_rails({Change::set_health, rail_0, 800}));
  until([&] { return path_of(*client, rail_0).health == 1000; });
}

TEST_F(Rails, TrafficFallsBackAcrossDriversAndReturns) {
  start("shm,tcp0(lo)");
  EXPECT_THAT(path_of(*client, rail_0).reason, HasSubstr("shared memory"));
  for (End* const end : {&*client, &*server}) {
    exchange([&] { must(end->node.change_rails({Change::fail, "shm"})); });
    exchange_until_it_carries(rail_0);
    exchange([&] { must(end->node.change_rails({Change::clear, "shm"})); });
    exchange_until([&] { return session.info().driver == "shm" && client->counters().lanes == 1; });
  }
}

TEST_F(Rails, AreAddedAndRemovedUnderTraffic) {
  start("tcp0(127.0.0.1)");
  for (End* const end : {&*client, &*server}) {
    exchange([&] { must(end->node.change_rails({Change::add, "tcp1(127.0.0.2)"})); });
  }
  exchange_until_it_carries(rail_1);
  exchange([&] { must(server->node.change_rails({Change::remove, "tcp0"})); });
  EXPECT_EQ(must(server->node.status()).rails.size(), 1);
  until([&] { return must(client->node.status()).peers.at(0).rails.size() == 1; });
  exchange();
  must(server->node.change_rails({Change::add, "tcp0(127.0.0.1)"}));
  exchange_until_it_carries(rail_0);
  exchange([&] { must(client->node.change_rails({Change::remove, rail_1})); });
}

TEST_F(Rails, ABadChangeNamesItsCauseAndChangesNothing) {
  start(two_rails);
  const auto attempt = [&](const RailChange& change) {
    return change_rails(client->node.name(), change);
  };
  EXPECT_THAT(attempt({Change::remove, "eth9"}), FailsWith(Errc::no_device, rail_1));
  EXPECT_THAT(attempt({Change::remove, "all"}), FailsWith(Errc::invalid_argument, "no rail"));
  EXPECT_THAT(attempt({Change::add, "tcp1(127.0.0.2)"}), FailsWith(Errc::in_use, "already"));
  EXPECT_THAT(attempt({Change::add, "tcp2(127.0.0.3),tcp3(eth9)"}),
              FailsWith(Errc::no_device, "eth9"));
  EXPECT_THAT(attempt({Change::add, std::string(mib, 'x')}), FailsWith(Errc::too_large));
  EXPECT_THAT(attempt({Change::set_health, "all", 1001}),
              FailsWith(Errc::invalid_argument, "1000"));
  EXPECT_THAT(attempt({Change::drop, "all", 0, NAN}), FailsWith(Errc::invalid_argument, "share"));
  EXPECT_THAT(attempt({Change::delay, "all"}), FailsWith(Errc::invalid_argument, "delay"));
  EXPECT_EQ(must(client->node.status()).rails.size(), 2);
  exchange();
}

TEST_F(Rails, APinnedSessionHasNoFallback) {
  start(two_rails, {}, {.peer_nid = rail_1});
  exchange();
  EXPECT_EQ(sent_on(rail_0), 0);
  const Session impossible = must(
      client->worker.connect(server->node.address(), {.local_nid = rail_0, .peer_nid = rail_1}));
  EXPECT_THAT(impossible.flush_and_wait(after(patience)), FailsWith(Errc::incompatible, "NIDs"));
}

TEST_F(Rails, AWorkerThatIsNotPolledCostsNoRailItsHealth) {
  start(two_rails, {{"peer-timeout", "2s"}});
  exchange_until_it_carries(rail_0);
  exchange_until_it_carries(rail_1);
  exchange([&] {
    poll_until({&*client}, [end = after(3500ms)] { return Clock::now() > end; });
    EXPECT_EQ(rail_of(*client, rail_0).health, 1000);
    EXPECT_EQ(rail_of(*client, rail_1).health, 1000);
  });
}

TEST(Topology, AWorkerFarFromAllItsRailsGetsAWarning) {
  const Scratch scratch;
  for (const bool far : {true, false}) {
    const std::string nic = R"(<object type="OSDev" name="lo" osdev_type="2"/>)";
    const auto package = [](int node, const std::string& devices) {
      return R"(<object type="Package"><object type="NUMANode" os_index=")" + std::to_string(node) +
             R"("/>)" + devices + "</object>";
    };
    const int own = End({}).counters().numa;
    const std::string file =
        scratch.file_with(R"(<topology><object type="Machine">)" + package(own, far ? "" : nic) +
                          package(own + 1, far ? nic : "") + "</object></topology>");
    std::string said;
    set_log_sink([&said](LogLevel /*level*/, std::string_view line) { said += line; });
    const End end({{"topology-file", file}, {"net", "shm,tcp0(lo)"}, {"log-level", "warning"}});
    set_log_sink({});
    EXPECT_EQ(said.find("far from all its rails (lo is on node") != std::string::npos, far) << said;
    EXPECT_EQ(must(end.node.status()).rails.at(1).numa, own + (far ? 1 : 0));
  }
}

}  // namespace
}  // namespace railyard::test
