// Opening a rail, and what it says when it cannot.

#include "eth_pmd/ports.hpp"

namespace railyard::test {
namespace {

using testing::HasSubstr;

class EthRail : public testing::Test {
 protected:
  Result<std::vector<std::unique_ptr<pmd::Rail>>> open(std::string_view net) {
    return open_on_rig(must(parse_net_spec(net)).at(0), context_);
  }

 private:
  std::unique_ptr<EventLoop> loop_ = must(EventLoop::create());
  pmd::RailContext context_{*loop_, {}, {}, {}};
};

TEST_F(EthRail, BadSettingsAreRefusedWithTheRemedy) {
  struct Case {
    const char* net;
    Errc code;
    const char* words;
  };
  using enum Errc;
  // clang-format off
  for (const Case& bad : std::to_array<Case>({
    {"dpdk0(net_memif7;ip=192.0.2.1/24)", no_device, "it has probed net_memif0, net_memif1"},
    {"dpdk0(0000:3b:00.0;ip=192.0.2.1/24)", no_device, "-a PCI or --vdev"},
    {"dpdk0(;ip=192.0.2.1/24)", no_device, "name one of net_memif0, net_memif1"},
    {"dpdk0(net_memif1)", bad_config, "dpdk(net_memif1;ip=192.0.2.1/24)"},
    {"dpdk0(net_memif1;ip=192.0.2.1)", bad_config, "with a prefix length"},
    {"dpdk0(net_memif1;ip=192.0.2.1/33)", bad_config, "with a prefix length"},
    {"dpdk0(net_memif1;ip=224.0.0.1/24)", bad_config, "a host's IPv4 address"},
    {"dpdk0(net_memif1;ip=fd00::1/64)", bad_config, "a host's IPv4 address"},
    {"dpdk0(net_memif1;ip=192.0.2.1/24;gateway=198.51.100.1)", bad_config, "name its router"},
    {"dpdk0(net_memif1;ip=192.0.2.1/24;gateway=192.0.2.1)", bad_config, "name its router"},
    {"dpdk0(net_memif1;ip=192.0.2.1/24;mtu=576)", bad_config, "1280"},
    {"dpdk0(net_memif1;ip=192.0.2.1/24;mtu=9000)", bad_config, "MTU of"},
    {"dpdk0(net_memif1;ip=192.0.2.1/24;vlan=3)", bad_config, "gateway"},
  })) {
    const auto opened = open(bad.net);
    ASSERT_THAT(opened, FailsWith(bad.code)) << bad.net;
    EXPECT_THAT(opened.error().message(), HasSubstr(bad.words));
  }
  // clang-format on
}

TEST_F(EthRail, APortServesOneRailAtATime) {
  auto first = must(open("dpdk0(net_memif1;ip=192.0.2.1/24)"));
  EXPECT_THAT(open("dpdk1(net_memif1;ip=192.0.2.9/24)"), FailsWith(Errc::in_use));
  first.clear();
  EXPECT_EQ(must(open("dpdk1(net_memif1;ip=192.0.2.9/24)")).at(0)->describe().nid.to_string(),
            "192.0.2.9@dpdk1");
}

TEST_F(EthRail, ANeighbourIsNearerThanAHostBehindTheGateway) {
  const auto distance = [this](std::string_view settings, const char* peer) {
    const auto rails = must(open("dpdk0(net_memif1;" + std::string(settings) + ")"));
    pmd::RailInfo info = rails.at(0)->describe();
    info.nid.address = peer;
    return rails.at(0)->distance_to(info, {});
  };
  EXPECT_EQ(distance("ip=192.0.2.1/24", "192.0.2.200"), 0U);
  EXPECT_EQ(distance("ip=192.0.2.1/25", "192.0.2.200"), std::nullopt);
  EXPECT_EQ(distance("ip=192.0.2.1/25;gateway=192.0.2.126", "192.0.2.200"), 1U);
  EXPECT_EQ(distance("ip=192.0.2.1/32;gateway=198.51.100.1", "192.0.2.200"), 1U);
}

TEST(EthNids, AreNoAddressForDiscovery) {
  const auto peer = Endpoint::parse_peer("192.0.2.1@dpdk0");
  ASSERT_THAT(peer, FailsWith(Errc::bad_config));
  EXPECT_THAT(peer.error().message(), HasSubstr("use the peer's host address"));
}

}  // namespace
}  // namespace railyard::test
