// Links that go down and paths that drop packets, in a network namespace of each test's own.

#include <fcntl.h>
#include <sched.h>

#include <fstream>

#include <fmt/core.h>

#include "base/interfaces.hpp"
#include "pmd/conformance.hpp"
#include "support/shell.hpp"
#include "tcp_pmd/rail.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view add_cable =
    "ip link add near type veth peer name far && ip address add 192.0.2.1/24 dev near && "
    "ip link set near up && ip link set far up";

/// The most bytes that any socket of the namespace, open or closed, has yet to deliver.
std::size_t longest_send_queue() {
  std::ifstream table("/proc/thread-self/net/tcp");
  std::string line;
  std::getline(table, line);
  std::size_t longest = 0;
  for (std::string skipped, queues; table >> skipped >> skipped >> skipped >> skipped >> queues;
       std::getline(table, line)) {
    longest = std::max<std::size_t>(longest, std::stoul(queues, nullptr, 16));
  }
  return longest;
}

class TcpNetwork : public testing::Test {
 protected:
  void SetUp() override {
    if (::unshare(CLONE_NEWNET) != 0) {
      GTEST_SKIP() << "making a network namespace needs CAP_SYS_ADMIN";
    }
    shell("ip link set lo up");
    rig.emplace(Driver{.open_rails = tcp::open_rails,
                       .connector_net = "tcp(lo)",
                       .acceptor_net = "tcp(lo)",
                       .adopt = tcp::adopt});
    rig->acceptor.context.on_change = [this] { ++changes; };
  }
  void TearDown() override {
    if (rig) {
      rig.reset();
      EXPECT_EQ(::setns(home_.get(), CLONE_NEWNET), 0);
    }
  }

  std::unique_ptr<pmd::Rail> open(std::string_view net) {
    return std::move(
        must(tcp::open_rails(must(parse_net_spec(net)).at(0), rig->acceptor.context)).at(0));
  }
  void await(const pmd::Rail& rail, bool up) {
    rig->until(up ? "the rail to come up" : "the rail to go down",
               [&] { return rail.describe().up == up; });
  }
  void let_pass(Duration time, const std::function<void()>& meanwhile) {
    rig->until("time to pass", [&, end = after(time)] {
      meanwhile();
      return Clock::now() >= end;
    });
  }
  static void drop(std::string_view hook, std::string_view packets) {
    shell(
        fmt::format("nft 'add table inet cut; add chain inet cut c {{ type filter hook {} priority "
                    "0; }}; add rule inet cut c {} drop'",
                    hook, packets));
  }

  std::optional<Rig> rig;
  unsigned changes = 0;

 private:
  Fd home_{::open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC)};
};

TEST_F(TcpNetwork, ARailFollowsItsLinkItsCarrierAndItsAddress) {
  shell(add_cable);
  rig->acceptor.rail = open("tcp(near)");
  const pmd::Rail& rail = *rig->acceptor.rail;
  await(rail, true);
  const std::initializer_list<std::pair<std::string_view, std::string_view>> faults = {
      {"ip link set near down", "ip link set near up"},
      {"ip link set far down", "ip link set far up"},
      {"ip address flush dev near", "ip address add 192.0.2.1/24 dev near"}};
  for (const auto& [fault, repair] : faults) {
    SCOPED_TRACE(fault);
    changes = 0;
    shell(fault);
    await(rail, false);
    EXPECT_EQ(changes, 1);
    shell(repair);
    await(rail, true);
    EXPECT_EQ(changes, 2);
    EXPECT_FALSE(rail.is_defunct());
  }
  rig->connector.rail =
      tcp::open_default_rail(SocketAddress::parse("192.0.2.1").value(), rig->connector.context);
  rig->link();
}

TEST_F(TcpNetwork, ARailIsDefunctOnceItsInterfaceIsRenumberedOrMadeAnew) {
  shell(add_cable);
  const std::initializer_list<std::pair<std::string_view, std::string_view>> replacements = {
      {"ip link del near", add_cable},
      {"ip address flush dev near", "ip address add 192.0.2.2/24 dev near"}};
  for (const auto& [removal, replacement] : replacements) {
    SCOPED_TRACE(removal);
    const auto rail = open("tcp(near)");
    await(*rail, true);
    shell(removal);
    await(*rail, false);
    EXPECT_FALSE(rail->is_defunct());
    changes = 0;
    shell(replacement);
    rig->until("the rail to be defunct", [&] { return rail->is_defunct(); });
    EXPECT_GT(changes, 0);
  }
}

TEST_F(TcpNetwork, LoopbackAndAVethTakeOneLane) {
  if (const char* const tree = std::getenv("RAILYARD_TEST_TREE");
      tree != nullptr && std::string_view(tree) == "arm64") {
    GTEST_SKIP() << "qemu-user has no ethtool requests";
  }
  shell(add_cable);
  const LinkInfo veth = link_info_of({"near", {}});
  EXPECT_EQ(std::tuple(veth.driver, veth.mbit_per_s, veth.members), std::tuple("veth", 10'000, 1));
  EXPECT_EQ(open("tcp(near)")->describe().lanes, 1);
  EXPECT_EQ(open("tcp(lo)")->describe().lanes, 1);
}

TEST_F(TcpNetwork, AnInterfaceThatIsDownOpensAsARailThatIsDown) {
  shell(fmt::format("{} && ip link set near down", add_cable));
  const auto rail = open("tcp(near)");
  EXPECT_FALSE(rail->describe().up);
  // An address that discovery has used works, whatever its link says.
  EXPECT_TRUE(
      tcp::open_default_rail(SocketAddress::parse("192.0.2.1").value(), rig->acceptor.context)
          ->describe()
          .up);
  shell("ip link set near up");
  await(*rail, true);
}

TEST_F(TcpNetwork, AnotherRailMayBeDestroyedWhenOneChanges) {
  shell(add_cable);
  rig->acceptor.rail = open("tcp(near)");
  auto other = open("tcp1(near)");
  await(*other, true);
  changes = 0;
  rig->acceptor.context.on_change = [&] {
    ++changes;
    other.reset();
  };
  shell("ip link set near down");
  rig->until("the change", [&] { return !other; });
  EXPECT_EQ(changes, 1);
}

struct Loss {
  const char* hook;
  const char* packets;
};

class TcpLoss : public TcpNetwork, public testing::WithParamInterface<Loss> {};
INSTANTIATE_TEST_SUITE_P(Each, TcpLoss,
                         testing::Values(Loss{"input", ""}, Loss{"output", ""},
                                         Loss{"input", "meta length > 1000"}));

TEST_P(TcpLoss, ALaneIsCutAndClosingItLeavesNoBacklog) {
  const Link link = rig->link();
  EXPECT_FALSE(link.near.lane->is_cut());
  drop(GetParam().hook, GetParam().packets);
  rig->send(link.near, pattern(0, 8000));
  rig->send(link.far, "small, so it may pass");
  rig->until("the lane to be cut", [&] { return link.near.lane->is_cut(); });
  EXPECT_GE(longest_send_queue(), 8000);
  link.near.lane->close();
  rig->until("the lane to close", [&] { return link.near.closed.has_value(); });
  EXPECT_LT(longest_send_queue(), 8000);
}

TEST_P(TcpLoss, ABulkyLaneClosedEarlyLeavesNoBacklog) {
  const Link link = rig->link();
  drop(GetParam().hook, GetParam().packets);
  rig->fill(link.near, 8000);
  let_pass(50ms, [] {});
  EXPECT_GE(longest_send_queue(), 100'000);
  link.near.lane->close();
  rig->until("the backlog to go", [] { return longest_send_queue() == 0; });
}

TEST_F(TcpNetwork, APeerThatDoesNotReadIsNotCut) {
  const Link link = rig->link();
  rig->acceptor.mode = Host::Mode::stopped;
  rig->fill(link.near, 8000);
  let_pass(2s, [&] { ASSERT_FALSE(link.near.lane->is_cut()); });  // three window probes
}

TEST_F(TcpNetwork, ACutIsFoundBehindAClosedWindow) {
  const Link link = rig->link();
  rig->acceptor.mode = Host::Mode::stopped;
  rig->fill(link.near, 8000);
  drop("input", "");
  rig->until("the lane to be cut", [&] { return link.near.lane->is_cut(); });
}

TEST_F(TcpNetwork, ALastSmallFrameOutlivesItsLaneAndABriefCut) {
  const Link link = rig->link();
  drop("input", "");
  rig->send(link.near, "goodbye");
  link.near.lane->close();
  rig->until("the lane to close", [&] { return link.near.closed.has_value(); });
  shell("nft flush ruleset");
  EXPECT_EQ(rig->receive(link.far), "goodbye");
}

}  // namespace
}  // namespace railyard::test
