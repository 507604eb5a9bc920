#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

#include <array>
#include <thread>

#include <fmt/core.h>

#include "base/socket.hpp"
#include "monitor/control_address.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

using testing::HasSubstr;

Node start(const Overrides& overrides = {}) { return must(Node::start(config_with(overrides))); }

std::string port_of(const Node& node) {
  return node.address().substr(node.address().rfind(':') + 1);
}

SocketAddress loopback(const std::string& port = "0") {
  return *SocketAddress::parse("127.0.0.1", static_cast<std::uint16_t>(std::stoul(port)));
}

bool wait_for(const Fd& socket, short event) {
  pollfd ready{socket.get(), event, 0};
  return ::poll(&ready, 1, 60'000) == 1;
}

Fd say_to(const Node& node, Bytes words) {
  Fd socket = must(connect_tcp(loopback(port_of(node))));
  EXPECT_TRUE(wait_for(socket, POLLOUT));
  EXPECT_EQ(::send(socket.get(), words.data(), words.size(), MSG_NOSIGNAL), words.size());
  return socket;
}

bool is_hung_up(const Fd& socket) { return wait_for(socket, POLLRDHUP); }

TEST(Discovery, OnePingTellsEverythingByAnyAddress) {
  const Node server =
      start({{"net", "shm,tcp3(lo)"}, {"workers", "2"}, {"advertise", "front.example:9"}});
  EXPECT_EQ(server.address(), "front.example:9");
  const Node plain = start({{"net", "shm,tcp3(lo)"}, {"workers", "2"}});
  Node client = start();
  for (const char* const host : {"127.0.0.1", "localhost", "127.0.0.1@tcp3", "0@shm"}) {
    const PeerInfo peer = must(client.discover(host + (":" + port_of(plain))));
    EXPECT_EQ(peer.incarnation, plain.incarnation());
    EXPECT_EQ(peer.name, plain.name());
    EXPECT_EQ(peer.workers, 2);
    EXPECT_EQ(peer.newest_version, 2);
    ASSERT_EQ(peer.rails.size(), 2);
    EXPECT_EQ(peer.rails[0].driver, "shm");
    EXPECT_EQ(peer.rails[1].nid, "127.0.0.1@tcp3");
  }
}

TEST(Discovery, TheDefaultRailsPreferSharedMemoryAndFollowTheRoute) {
  End server(Overrides{{"listen", "[::1]"}});
  End near(Overrides{});
  End tcp_only(Overrides{{"net", "tcp0(::1)"}});
  End by_priority(Overrides{{"net", "shm(;priority=1),tcp0(::1)"}});
  for (const auto& [client, nid] : {std::pair(&near, "0@shm"), std::pair(&tcp_only, "::1@tcp"),
                                    std::pair(&by_priority, "::1@tcp")}) {
    const Session session = must(client->worker.connect(server.node.address()));
    // A worse lane carries the messages until the best one has answered.
    poll_until({client, &server}, [&session, expected = nid] {
      must(session.flush_and_wait(after(patience)));
      return session.info().peer_nid == expected;
    });
  }
}

TEST(Discovery, NoNetInCommonListsBothSides) {
  const Node server = start({{"net", "tcp1(lo)"}});
  End client(Overrides{{"net", "shm"}});
  const Status status = must(client.worker.connect(server.address())).flush_and_wait();
  EXPECT_THAT(status, FailsWith(Errc::incompatible,
                                "(0@shm) can reach one of the peer's (127.0.0.1@tcp1)"));
}

TEST(Discovery, OnlyHoldersOfTheKeyGetIn) {
  const Node server = start();
  EXPECT_THAT(start({{"key", "some other cluster's key"}}).discover(server.address()),
              FailsWith(Errc::auth_failed, "the cluster keys differ"));
  Node open = start({{"no-auth", "true"}});
  EXPECT_THAT(open.discover(server.address()), FailsWith(Errc::auth_failed, "needs a cluster key"));
  EXPECT_THAT(start().discover(open.address()), FailsWith(Errc::auth_failed, "--no-auth"));
  EXPECT_THAT(start({{"no-auth", "true"}}).discover(open.address()), Succeeds());
  EXPECT_THAT(start().discover(server.address()), Succeeds());
}

TEST(Discovery, StrangersOnThePortAreDroppedAndDelayNoOne) {
  const Node server = start();
  const Fd silent = say_to(server, {});
  const Fd halfway = say_to(server, as_bytes("RYDS&"));
  Data garbled = pattern(500, 1);
  std::ranges::copy(as_bytes("RYDS"), garbled.begin());
  for (const Bytes words :
       {as_bytes("GET / HTTP/1.1\r\n\r\n"), Bytes(garbled), Bytes(garbled).subspan(4)}) {
    EXPECT_TRUE(is_hung_up(say_to(server, words)));
  }
  EXPECT_THAT(start().discover(server.address()), Succeeds());
  EXPECT_EQ(must(server.status()).refused_connections, 3);
}

TEST(Discovery, ASilentConnectionIsClosedInTime) {
  const Node server = start({{"connect-timeout", "20ms"}});
  for (const char* const words : {"", "RY", "RYDS"}) {
    EXPECT_TRUE(is_hung_up(say_to(server, as_bytes(words)))) << words;
  }
}

TEST(Discovery, ASilentListenerTimesOutAndDelaysNoOther) {
  const Fd mute = must(listen_tcp(loopback()));
  const std::string address = SocketAddress::local_of(mute).to_string();
  EXPECT_THAT(start({{"connect-timeout", "20ms"}}).discover(address),
              FailsWith(Errc::unreachable, "no answer within 20 ms"));

  End client(Overrides{});
  const Node server = start();
  const Session waiting = must(client.worker.connect(address));
  EXPECT_THAT(client.node.discover(server.address()), Succeeds());
  EXPECT_THAT(waiting.status(), Succeeds());
  EXPECT_THAT(client.node.shutdown(after(patience)), Succeeds());
  EXPECT_THAT(waiting.status(), FailsWith(Errc::shut_down));
}

TEST(Discovery, FailedConnectsBackOff) {
  const std::string address = start().address();
  Node client = start({{"reconnect-min", "20ms"}, {"reconnect-max", "80ms"}});
  const Deadline began = Clock::now();
  for (int attempt = 0; attempt < 4; ++attempt) {
    EXPECT_THAT(client.discover(address),
                FailsWith(Errc::unreachable, "check that a node listens"));
  }
  // A bound from below, which no slow machine can break.
  EXPECT_GE(Clock::now() - began, 20ms + 40ms + 40ms);
}

TEST(Discovery, APeerExpiresOnlyOnceNoSessionUsesIt) {
  End server(Overrides{});
  End client(Overrides{{"peer-expiry", "5ms"}});
  const Node unused = start();
  const Session session = must(client.worker.connect(server.node.address()));
  must(session.flush_and_wait());
  must(client.node.discover(unused.address()));
  poll_until({}, [&] { return must(unused.status()).peers.empty(); });
  EXPECT_THAT(session.flush_and_wait(), Succeeds());
  session.close();
  poll_until({&client, &server}, [&] { return must(server.node.status()).peers.empty(); });
}

TEST(Node, RefusesWhatIsTakenOrMissingByName) {
  const Node first = start();
  const auto attempt = [](const Overrides& overrides) {
    return Node::start(config_with(overrides));
  };
  EXPECT_THAT(attempt({{"listen", first.address()}}),
              FailsWith(Errc::in_use, "the port is in use"));
  EXPECT_THAT(attempt({{"name", first.name()}}), FailsWith(Errc::in_use, "--name"));
  EXPECT_THAT(attempt({{"net", "tcp0(nosuch0)"}}), FailsWith(Errc::no_device, "nosuch0"));
  EXPECT_THAT(attempt({{"net", "o2ib0(nosuch0)"}}), FailsWith(Errc::no_device, "nosuch0"));
  End end(Overrides{});
  EXPECT_THAT(end.node.attach(), FailsWith(Errc::in_use, "--workers"));
  EXPECT_THAT(end.worker.connect("10.0.0@tcp"), FailsWith(Errc::bad_config, "bad NID"));
  EXPECT_THAT(end.node.allocate(std::size_t{1} << 50U), FailsWith(Errc::no_memory));
}

TEST(Node, AnswersForItsStatusByName) {
  const Node node = start();
  EXPECT_THAT(must(query_status(node.name())), HasSubstr(R"("address":")" + node.address()));
  EXPECT_THAT(query_status(node.name() + "x"), FailsWith(Errc::unreachable, "--name"));
}

TEST(Node, AFullBacklogIsNotTakenForAnAbsentNode) {
  const std::string name = fmt::format("busy-{}", ::getpid());
  const Fd listener = must(listen_for_control(name));
  ASSERT_EQ(::listen(listener.get(), 0), 0);
  const Fd earlier = must(connect_for_control(name, Clock::now()));
  EXPECT_THAT(connect_for_control(name, Clock::now()),
              FailsWith(Errc::unreachable, "too many wait"));
  const std::jthread server([&listener] {
    std::this_thread::sleep_for(50ms);
    const Fd accepted(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  });
  EXPECT_THAT(connect_for_control(name, after(patience)), Succeeds());
}

TEST(Node, LeavesTheCallersAffinityAlone) {
  cpu_set_t before;
  cpu_set_t later;
  ASSERT_EQ(::sched_getaffinity(::getppid(), sizeof before, &before), 0);
  Node node = start();
  must(node.launch());
  ASSERT_EQ(::sched_getaffinity(0, sizeof later, &later), 0);
  EXPECT_TRUE(CPU_EQUAL(&before, &later));
}

}  // namespace
}  // namespace railyard::test
