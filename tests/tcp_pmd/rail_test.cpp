// The conformance suite, and how rails are opened and find each other.

#include "tcp_pmd/rail.hpp"

#include <fmt/core.h>

#include "base/text.hpp"
#include "pmd/conformance.hpp"
#include "tcp_pmd/contact.hpp"
#include "tcp_pmd/lane_count.hpp"

namespace railyard::test {
namespace {

using tcp::Contact;
using Kind = tcp::Contact::Kind;

Driver tcp_driver(const std::string& net, bool encrypted = false) {
  return {.open_rails = tcp::open_rails,
          .connector_net = net,
          .acceptor_net = net,
          .features = {.tails = true, .lossless = true, .wakes = true},
          .encrypted = encrypted,
          .adopt = tcp::adopt};
}

INSTANTIATE_TEST_SUITE_P(Tcp, Conformance, testing::Values(tcp_driver("tcp(lo)")));
INSTANTIATE_TEST_SUITE_P(EncryptedTcp, Conformance, testing::Values(tcp_driver("tcp(lo)", true)));

SocketAddress address(std::string_view host, std::uint16_t port = 0) {
  return SocketAddress::parse(host, port).value();
}

Contact contact_of(const pmd::Rail& rail) { return Contact::decode(rail.describe().metadata); }

void expect_round_trip(Rig& rig) {
  const auto [near, far] = rig.link();
  rig.send(far, "answer");
  EXPECT_EQ(rig.receive(near), "answer");
}

class TcpRail : public testing::Test {
 protected:
  auto open(std::string_view net) {
    return tcp::open_rails(must(parse_net_spec(net)).at(0), rig.acceptor.context);
  }

  Rig rig{tcp_driver("tcp(lo)")};
};

TEST_F(TcpRail, SharesTheDiscoveryPortAtTheSameAddress) {
  EXPECT_EQ(rig.acceptor.rail->describe().nid.to_string(), "127.0.0.1@tcp");
  EXPECT_EQ(rig.acceptor.rail->device(), "lo");
  EXPECT_EQ(contact_of(*rig.acceptor.rail).kind, Kind::discovery_port);
  EXPECT_EQ(contact_of(*rig.acceptor.rail).port, rig.acceptor.context.discovery_address.port());
}

TEST_F(TcpRail, SharesTheDiscoveryPortUnderAWildcard) {
  for (const char* wildcard : {"0.0.0.0", "::"}) {
    rig.acceptor.context.discovery_address = address(wildcard, 7000);  // nothing listens there
    EXPECT_EQ(contact_of(*must(open("tcp(127.0.0.2)")).at(0)).kind, Kind::discovery_port);
  }
}

TEST_F(TcpRail, ListensItselfAtAnotherAddress) {
  rig.acceptor.rail = std::move(must(open("tcp1(127.0.0.2)")).at(0));
  EXPECT_EQ(rig.acceptor.rail->describe().nid.to_string(), "127.0.0.2@tcp1");
  EXPECT_EQ(contact_of(*rig.acceptor.rail).kind, Kind::own_port);
  expect_round_trip(rig);
}

TEST_F(TcpRail, IsReachedAtItsOwnAddressWhereverTheNodeListens) {
  const SocketAddress rail = address("127.0.0.2");
  for (const char* listen : {"0.0.0.0", "127.0.0.2", "127.0.0.3"}) {
    rig.acceptor.context.discovery_address = address(listen, 7000);  // nothing listens there
    const pmd::RailInfo info = must(open("tcp(127.0.0.2)")).at(0)->describe();
    const pmd::Route route{address("127.0.0.1"), address("127.0.0.3", 7000)};
    const Interface from{"lo", route.local, 8};
    EXPECT_TRUE(tcp::destinations_of(info, route, from, {}).at(0).same_host(rail)) << listen;
  }
}

TEST_F(TcpRail, WithoutADeviceOpensNoOutsidePort) {
  const auto rails = must(open("tcp"));
  ASSERT_FALSE(rails.empty());
  for (const auto& rail : rails) {
    EXPECT_EQ(contact_of(*rail).kind, rail->device() == "lo" ? Kind::discovery_port : Kind::none);
  }
}

TEST_F(TcpRail, DefaultRailsMeetAtTheDiscoveryAddress) {
  rig.connector.rail = tcp::open_default_rail(address("127.0.0.1"), rig.connector.context);
  // As behind address translation: the rail's own address leads nowhere.
  rig.acceptor.rail = tcp::open_default_rail(address("127.0.0.9"), rig.acceptor.context);
  EXPECT_EQ(rig.acceptor.rail->describe().nid.to_string(), "127.0.0.9@tcp");
  EXPECT_EQ(rig.connector.rail->distance_to(rig.acceptor.rail->describe(), rig.route()), 0U);
  expect_round_trip(rig);
}

TEST_F(TcpRail, BadSpecsNameTheRemedy) {
  EXPECT_THAT(open("tcp(nosuch0)"), FailsWith(Errc::no_device, "lo (127.0.0.1)"));
  EXPECT_THAT(open("tcp(192.0.2.77)"), FailsWith(Errc::no_device, "192.0.2.77"));
  EXPECT_THAT(open("tcp(lo;prot=1)"), FailsWith(Errc::bad_config, "it has port"));
  EXPECT_THAT(open("tcp(lo;port=65536)"), FailsWith(Errc::bad_config, "65535"));
  const auto taken = rig.connector.context.discovery_address.port();
  EXPECT_THAT(open(fmt::format("tcp(lo;port={})", taken)), FailsWith(Errc::in_use, "in use"));
}

TEST_F(TcpRail, PortWithoutAListenerIsUnreachable) {
  const auto discovery = rig.acceptor.context.discovery_address;
  ASSERT_EQ(::shutdown(rig.acceptor.discovery.socket().get(), SHUT_RD), 0);
  EXPECT_THAT(rig.connect(), FailsWith(Errc::unreachable, discovery.to_string()));
}

TEST(TcpOverIpv6, CarriesFramesOnTheDiscoveryPortAndOnItsOwn) {
  if (!listen_tcp(address("::1"))) {
    GTEST_SKIP() << "the loopback interface has no IPv6 address";
  }
  for (const char* discovery_host : {"::1", "127.0.0.1"}) {
    Driver driver = tcp_driver("tcp(::1)");
    driver.discovery_host = discovery_host;
    Rig rig(driver);
    EXPECT_EQ(rig.acceptor.rail->describe().nid.to_string(), "::1@tcp");
    expect_round_trip(rig);
  }
}

// The rest only computes with addresses.

std::string destination(const char* rail, const Contact& contact, const SocketAddress& found_at,
                        bool translated = true) {
  const pmd::Route route{address(found_at.is_loopback() ? "127.0.0.1" : "192.0.2.1"), found_at,
                         translated};
  std::vector<std::string> found;
  for (const SocketAddress& to :
       tcp::destinations_of({.nid = {rail, {}}, .metadata = contact.encode()}, route,
                            {"eth0", address("192.0.2.1"), 24}, {})) {
    found.push_back(to.to_string());
  }
  return found.empty() ? "none" : join(found);
}

TEST(TcpContact, DestinationFollowsTheRouteOnlyThroughTranslation) {
  const char* const rail = "198.51.100.5";
  const Contact shared{Kind::discovery_port, 7988};
  EXPECT_EQ(destination(rail, shared, address(rail, 7988), false), "198.51.100.5:7988");
  EXPECT_EQ(destination(rail, shared, address("192.0.2.5", 7988), false), "198.51.100.5:7988");
  EXPECT_EQ(destination(rail, shared, address("192.0.2.5", 9000)),
            "192.0.2.5:9000, 198.51.100.5:7988");
  EXPECT_EQ(destination(rail, shared, address("203.0.113.9", 7988)),
            "203.0.113.9:7988, 198.51.100.5:7988");
  // Lanes stay inside a tunnel.
  EXPECT_EQ(destination(rail, shared, address("127.0.0.1", 9000)), "127.0.0.1:9000");

  const SocketAddress elsewhere = address("203.0.113.9", 9000);
  EXPECT_EQ(destination(rail, {Kind::as_discovered}, elsewhere), "203.0.113.9:9000");
  EXPECT_EQ(destination(rail, {Kind::own_port, 5000}, elsewhere), "198.51.100.5:5000");
  EXPECT_EQ(destination(rail, {Kind::own_port, 5000, 5001}, elsewhere),
            "198.51.100.5:5000, 198.51.100.5:5001");
  EXPECT_EQ(destination(rail, {Kind::none}, elsewhere), "none");
  EXPECT_EQ(destination(rail, {Kind::own_port, 0}, elsewhere), "none");
  EXPECT_EQ(destination(rail, {Kind{9}, 5000}, elsewhere), "none");
  EXPECT_EQ(destination("0.0.0.0", {Kind::own_port, 5000}, elsewhere), "none");
  EXPECT_EQ(destination("nonsense", {Kind::own_port, 5000}, elsewhere), "none");
}

TEST(TcpContact, TheRouteAndTheSubnetAreNearest) {
  pmd::Route route{address("192.0.2.1"), address("203.0.113.5")};
  const std::array own = {Interface{"eth0", address("192.0.2.1")},
                          Interface{"docker0", address("172.17.0.1")}};
  const auto distance = [&](const char* from, const char* to) {
    return tcp::distance_between({"any", address(from), 24}, address(to), route, own);
  };
  EXPECT_EQ(distance("192.0.2.1", "203.0.113.5"), 0U);
  EXPECT_EQ(distance("198.51.100.1", "198.51.100.5"), 0U);
  EXPECT_EQ(distance("198.51.100.1", "203.0.113.5"), 1U);
  EXPECT_FALSE(distance("192.0.2.1", "2001:db8::5"));
  EXPECT_FALSE(distance("127.0.0.1", "203.0.113.5"));
  // This host's own addresses lead to the peer only if it is here too.
  EXPECT_FALSE(distance("127.0.0.1", "127.0.0.1"));
  EXPECT_FALSE(distance("172.17.0.1", "172.17.0.1"));
  EXPECT_FALSE(distance("192.0.2.1", "172.17.0.1"));
  route.remote = route.local;
  EXPECT_EQ(distance("127.0.0.1", "127.0.0.1"), 0U);
  EXPECT_EQ(distance("172.17.0.1", "172.17.0.1"), 0U);
}

TEST(TcpLanes, FollowTheSpeedTheCloudAndTheBond) {
  EXPECT_EQ(tcp::lanes_for({}), 1);
  EXPECT_EQ(tcp::lanes_for({"wireguard"}), 1);
  EXPECT_EQ(tcp::lanes_for({"veth", 10'000}), 1);
  EXPECT_EQ(tcp::lanes_for({"ice", 25'000}), 3);
  EXPECT_EQ(tcp::lanes_for({"mlx5_core", 400'000}), 4);
  EXPECT_EQ(tcp::lanes_for({"virtio_net"}), 3);
  EXPECT_EQ(tcp::lanes_for({"ena"}), 5);
  EXPECT_EQ(tcp::lanes_for({"bonding", 4'000, 4}), 4);
}

}  // namespace
}  // namespace railyard::test
