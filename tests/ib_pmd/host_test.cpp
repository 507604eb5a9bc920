// The parts of the ib driver that need no device.

#include <fstream>

#include "ib_pmd/address.hpp"
#include "ib_pmd/link_width.hpp"
#include "ib_pmd/rail.hpp"
#include "ib_pmd/wire.hpp"
#include "support/expect.hpp"

namespace railyard::ib {
namespace {

using test::FailsWith;
using test::must;
using test::Succeeds;

RailSpec spec_of(const std::string& net) { return must(parse_net_spec(net)).at(0); }

Result<Settings> parse(const std::string& settings) {
  return Settings::parse(spec_of("o2ib(mlx5_0:1;" + settings + ")"));
}

TEST(IbSettings, AreRead) {
  const Settings settings =
      must(parse("timeout=14;retry_count=3;rnr_timer=1;tclass=106;sl=2;mtu=1024;gid_index=3;"
                 "pkey=0x8001;max_lanes=9;qp=rc;path=verbs"));
  EXPECT_EQ(settings.timeout, 14);
  EXPECT_EQ(settings.retry_count, 3);
  EXPECT_EQ(settings.rnr_timer, 1);
  EXPECT_EQ(settings.tclass, 106);
  EXPECT_EQ(settings.sl, 2);
  EXPECT_EQ(settings.mtu, IBV_MTU_1024);
  EXPECT_EQ(settings.gid_index, 3);
  EXPECT_EQ(settings.pkey, 0x8001);
  EXPECT_EQ(settings.max_lanes, 9U);
  EXPECT_EQ(settings.transport, Transport::rc);
  EXPECT_EQ(settings.path, Settings::Path::verbs);
  EXPECT_EQ(must(parse("qp=XRC;path=auto")).transport, Transport::xrc);
  EXPECT_EQ(must(parse("qp=XRC;path=auto")).path, std::nullopt);
}

TEST(IbSettings, BadOnesAreRefusedWithAReason) {
  EXPECT_THAT(parse("timout=14"), FailsWith(Errc::bad_config, "it has timeout"));
  EXPECT_THAT(parse("timeout=0"), FailsWith(Errc::bad_config, "timeout"));
  EXPECT_THAT(parse("retry_count=8"), FailsWith(Errc::bad_config, "retry_count"));
  EXPECT_THAT(parse("mtu=1500"), FailsWith(Errc::bad_config, "1024, 2048"));
  EXPECT_THAT(parse("qp=dc"), FailsWith(Errc::bad_config, "use rc, xrc or auto"));
  EXPECT_THAT(parse("path=devx"), FailsWith(Errc::bad_config, "use verbs, direct or auto"));
}

TEST(IbSettings, MustSuitTheLinkLayer) {
  const auto check = [](const std::string& settings, std::uint8_t link_layer) {
    ibv_port_attr port{};
    port.link_layer = link_layer;
    port.gid_tbl_len = 8;
    return must(parse(settings)).check_against(port);
  };
  EXPECT_THAT(check("pkey=1;sl=15", IBV_LINK_LAYER_INFINIBAND), Succeeds());
  EXPECT_THAT(check("gid_index=7;sl=7", IBV_LINK_LAYER_ETHERNET), Succeeds());
  EXPECT_THAT(check("gid_index=0", IBV_LINK_LAYER_INFINIBAND),
              FailsWith(Errc::bad_config, "IPoIB"));
  EXPECT_THAT(check("pkey=1", IBV_LINK_LAYER_ETHERNET), FailsWith(Errc::bad_config, "VLAN"));
  EXPECT_THAT(check("sl=8", IBV_LINK_LAYER_ETHERNET), FailsWith(Errc::bad_config, "0 to 7"));
  EXPECT_THAT(check("gid_index=8", IBV_LINK_LAYER_ETHERNET), FailsWith(Errc::bad_config, "8 entr"));
}

/// As an mlx5 port has it: each address twice, link-local ones first.
std::vector<PortAddress> roce_table() {
  std::vector<PortAddress> table;
  for (const auto& [interface, ip] :
       {std::pair("eth2", ""), {"eth2", "fd00::5"}, {"eth2", "10.0.0.5"}, {"eth2.7", "10.7.0.5"}}) {
    for (const Fabric fabric : {Fabric::roce_v1, Fabric::roce_v2}) {
      table.push_back({.interface = interface,
                       .ip = SocketAddress::parse(ip),
                       .fabric = fabric,
                       .gid_index = static_cast<std::uint8_t>(table.size())});
    }
  }
  return table;
}

TEST(IbAddress, PrefersRoceV2AndThenIpv4) {
  const auto table = roce_table();
  const auto choice_among_first = [&](std::size_t count) {
    return must(choose_address(std::span(table).first(count), "", {})).gid_index;
  };
  EXPECT_EQ(choice_among_first(8), 5);
  EXPECT_EQ(choice_among_first(5), 3);
  EXPECT_EQ(choice_among_first(3), 2);
  EXPECT_THAT(choose_address(std::span(table).first(2), "", {}),
              FailsWith(Errc::no_device, "no IP address"));
}

TEST(IbAddress, FollowsTheInterfaceAndTheGidIndex) {
  const auto table = roce_table();
  EXPECT_EQ(must(choose_address(table, "eth2.7", {})).gid_index, 7);
  EXPECT_EQ(must(choose_address(table, "", must(parse("gid_index=2")))).ip->host(), "fd00::5");
  EXPECT_THAT(choose_address(table, "", must(parse("gid_index=1"))),
              FailsWith(Errc::no_device, "GID 1"));
}

TEST(IbAddress, FollowsThePartitionWhateverItsMembership) {
  const std::vector<PortAddress> table = {
      {.interface = "ib0", .ip = SocketAddress::parse("10.0.0.5"), .pkey = 0xffff},
      {.interface = "ib0.8001", .ip = SocketAddress::parse("10.1.0.5"), .pkey = 0x8001}};
  EXPECT_EQ(must(choose_address(table, "", {})).interface, "ib0");
  EXPECT_EQ(must(choose_address(table, "", must(parse("pkey=1")))).interface, "ib0.8001");
  EXPECT_THAT(choose_address(table, "", must(parse("pkey=2"))),
              FailsWith(Errc::no_device, "partition 0x2"));
}

TEST(IbAddress, PrefersFullMembershipOfAPartition) {
  const auto table = std::to_array<std::uint16_t>({0x7fff, 0, 0x0001, 0x8000, 0x8001});
  EXPECT_EQ(choose_pkey(table, any_pkey), 4);
  EXPECT_EQ(choose_pkey(table, 1), 4);
  EXPECT_EQ(choose_pkey(table, 0xffff), 0);
  EXPECT_EQ(choose_pkey(table, 2), std::nullopt);
}

TEST(IbLinkWidth, CountsTheSpeedAndTheMembersThatSend) {
  const std::filesystem::path sys = testing::TempDir() + "link-width-" + std::to_string(::getpid());
  const auto put = [&](const std::string& name, std::string_view text) {
    std::filesystem::create_directories((sys / name).parent_path());
    std::ofstream(sys / name) << text << '\n';
  };
  const auto lanes = [&](const char* interface) {
    return LinkWidth::read(sys / "port", sys / interface).lanes();
  };
  EXPECT_EQ(lanes("eth0"), 1U);
  put("port/rate", "800 Gb/sec (4X XDR)");
  EXPECT_EQ(lanes("eth0"), 4U);
  put("port/rate", "200 Gb/sec (4X HDR)");
  EXPECT_EQ(lanes("eth0"), 1U);
  put("bond0/bonding/slaves", "eth0 eth1 eth2");
  put("bond0/bonding/ad_num_ports", "2");
  std::filesystem::create_directory(sys / "bond0.7");
  std::filesystem::create_directory_symlink("../bond0", sys / "bond0.7/lower_bond0");
  for (const auto& [mode, count] :
       {std::pair("active-backup 1", 1U), {"balance-xor 2", 3U}, {"802.3ad 4", 2U}}) {
    put("bond0/bonding/mode", mode);
    EXPECT_EQ(lanes("bond0"), count) << mode;
    EXPECT_EQ(lanes("bond0.7"), count) << mode;
  }
  std::filesystem::remove_all(sys);
}

TEST(IbWire, BadTermsAreRefused) {
  const auto decoded = [](const CmTerms& terms) {
    return pmd::decode_offer<CmTerms>(pmd::encode_offer(terms, {})).transform([](const auto&) {});
  };
  EXPECT_THAT(decoded({.tag = 4, .mtu = IBV_MTU_256}), Succeeds());
  EXPECT_THAT(decoded({.mtu = 0}), FailsWith(Errc::protocol));
  EXPECT_THAT(decoded({.mtu = 6}), FailsWith(Errc::protocol));
  EXPECT_THAT(decoded({.tag = 1}), FailsWith(Errc::protocol));
}

TEST(IbRails, WithoutRdmaOnlyANamedDeviceIsAnError) {
  if (!verbs::list_devices(IBV_TRANSPORT_IB).empty()) {
    GTEST_SKIP() << "this machine has RDMA devices";
  }
  const auto loop = must(EventLoop::create());
  pmd::RailContext context{*loop, {}, {}, {}};
  testing::internal::CaptureStderr();
  const auto rails = open_rails(spec_of("o2ib"), context);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_TRUE(rails && rails->empty());
  EXPECT_THAT(open_rails(spec_of("o2ib(mlx5_0)"), context),
              FailsWith(Errc::no_device, "'mlx5_0'; this machine has none"));
}

}  // namespace
}  // namespace railyard::ib
