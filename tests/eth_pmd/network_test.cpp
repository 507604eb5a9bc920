// The driver among others on a bridge, where the kernel is both a neighbour and a router.

#include <sys/socket.h>

#include "eth_pmd/ports.hpp"
#include "eth_pmd/wire.hpp"
#include "support/shell.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

Fd kernels_socket() {
  Fd socket(::socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const SocketAddress own = SocketAddress::parse("192.0.2.254").value().with_port(eth::udp_port);
  EXPECT_EQ(::bind(socket.get(), own.data(), own.size()), 0);
  return socket;
}

Result<pmd::Connection> dial(Rig& rig, const char* address, const std::function<bool()>& enough) {
  pmd::RailInfo peer = rig.acceptor.rail->describe();
  peer.nid.address = address;
  std::optional<Result<pmd::Connection>> result;
  const auto attempt = rig.connector.rail->connect(
      rig.connector.port, peer, rig.route(), as_bytes("the ticket"),
      [&result](Result<pmd::Connection> outcome) { result.emplace(std::move(outcome)); });
  rig.until("the attempt", [&] { return result || enough(); });
  return result ? std::move(*result) : Error(Errc::cancelled);
}

TEST(EthNetwork, AnswersTheKernelsArp) {
  Rig rig(eth_driver());
  shell("ip neighbour flush dev br0");
  const Fd socket = kernels_socket();
  const SocketAddress rail = SocketAddress::parse("192.0.2.2").value().with_port(53);
  ASSERT_EQ(::sendto(socket.get(), "hello", 5, 0, rail.data(), rail.size()), 5);
  // The kernel holds the datagram until it has an answer.
  rig.until("the datagram", [&] { return rig.acceptor.rail->packet_drops().foreign != 0; });
  shell(
      "ip neighbour show 192.0.2.2 | grep -q \"$(ip -brief link show port1 | grep -o "
      "'..:..:..:..:..:..')\"");
}

TEST(EthNetwork, TheKernelTakesItsPacketsForUdp) {
  Rig rig(eth_driver());
  const Fd socket = kernels_socket();
  std::string datagram(2000, '\0');
  std::ignore = dial(rig, "192.0.2.254",
                     [&] { return ::recv(socket.get(), datagram.data(), datagram.size(), 0) > 0; });
  EXPECT_THAT(datagram, testing::HasSubstr("the ticket"));
}

TEST(EthNetwork, AHostThatIsNotThereIsNamed) {
  Rig rig(eth_driver());
  const auto result = dial(rig, "192.0.2.77", [] { return false; });
  ASSERT_THAT(result, FailsWith(Errc::unreachable));
  EXPECT_THAT(result.error().message(), testing::HasSubstr("192.0.2.77 does not answer ARP"));
}

TEST(EthNetwork, ReachesAnotherSubnetThroughAGateway) {
  Driver driver = eth_driver();
  driver.connector_net = "dpdk0(net_af_packet0;ip=192.0.2.1/24;gateway=192.0.2.254)";
  driver.acceptor_net = "dpdk0(net_af_packet1;ip=198.51.100.2/24;gateway=198.51.100.254)";
  Rig rig(driver);
  const Link link = rig.link();
  rig.send(link.far, pattern(0, pmd::standard_frame_size));
  EXPECT_TRUE(rig.receive(link.near) == pattern(0, pmd::standard_frame_size));

  shell("echo 0 >/proc/sys/net/ipv4/conf/br0/forwarding");
  const Deadline cut_at = Clock::now();
  rig.until("the lane to be found cut", [&] { return link.near.lane->is_cut(); });
  EXPECT_GT(Clock::now() - cut_at, 1s) << "a pause can last that long, however often it is asked";
  rig.send(link.near, "lost");
  rig.idle_for(1s);
  shell("echo 1 >/proc/sys/net/ipv4/conf/br0/forwarding");
  EXPECT_THAT(link.far.frames, testing::IsEmpty());
}

void expect_lanes_to_be_steered(const Driver& driver) {
  Rig rig(driver);
  const auto received_by = [port = port_of(rig.acceptor)](unsigned queue) {
    rte_eth_stats stats{};
    rte_eth_stats_get(port, &stats);
    return stats.q_ipackets[queue];
  };
  std::uint64_t misdirected = 0;
  // Half of them begin on the other queue.
  for (int lane = 0; lane < 32; ++lane) {
    const Link link = rig.link();
    rig.until("a run of frames to come by the first queue", [&] {
      const std::uint64_t before = received_by(1);
      for (int frame = 0; frame < 10; ++frame) {
        rig.send(link.near, "frame");
        EXPECT_EQ(rig.receive(link.far), "frame");
      }
      misdirected += received_by(1) - before;
      return received_by(1) == before;
    });
  }
  EXPECT_GT(misdirected, 0U);
}

TEST(EthNetwork, EachLaneIsSteeredToItsWorkersQueue) { expect_lanes_to_be_steered(eth_driver()); }

TEST(EthNetwork, EncryptedLanesAreSteeredToo) { expect_lanes_to_be_steered(eth_driver(true)); }

}  // namespace
}  // namespace railyard::test
