// The parts of the ib driver that need no device.

#include <fstream>

#include "ib_pmd/address.hpp"
#include "ib_pmd/link_width.hpp"
#include "ib_pmd/rail.hpp"
#include "ib_pmd/wire.hpp"
#include "ib_pmd/xrc/steps.hpp"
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

TEST(IbWire, OfferIsInNetworkOrderAndSurvivesPadding) {
  Buffer bytes =
      Offer{true, true, IBV_MTU_1024, 0x0102, 0x03040508, 0x0708'09, 0x0a0b'0c, as_bytes("abc")}
          .encode();
  EXPECT_EQ(as_text(bytes),
            "\x01\x13\x03\x03\x01\x02\x03\x04\x05\x08\x07\x08\x09\x0a\x0b\x0c"
            "abc");
  const Buffer exact = bytes;
  bytes.resize(180);
  EXPECT_EQ(must(Offer::decode(bytes)).encode(), exact);
  EXPECT_EQ(Offer{.ticket = Buffer(pmd::max_ticket_size)}.encode().size(), 56U);
}

TEST(IbWire, BadOffersAreRefused) {
  const auto changed = [](std::size_t index, std::uint8_t value) {
    Buffer bytes = Offer{.ticket = as_bytes("abc")}.encode();
    bytes.resize(180);
    bytes.at(index) = std::byte{value};
    return Offer::decode(bytes).transform([](const Offer&) {});
  };
  EXPECT_THAT(changed(0, 2), FailsWith(Errc::incompatible, "versions 1 and 2"));
  EXPECT_THAT(changed(0, 0), FailsWith(Errc::incompatible));
  // By its own length, whatever the kernel has padded it to.
  for (const std::uint8_t length : std::to_array<std::uint8_t>({0, 3, 4, 15, 181})) {
    EXPECT_THAT(changed(1, length), FailsWith(Errc::protocol, "too short")) << int{length};
  }
  EXPECT_THAT(changed(1, 16), Succeeds());
  EXPECT_THAT(changed(1, 57), FailsWith(Errc::protocol));
  EXPECT_THAT(changed(3, 0), FailsWith(Errc::protocol));
  EXPECT_THAT(changed(3, 6), FailsWith(Errc::protocol));
  EXPECT_THAT(changed(9, 1), FailsWith(Errc::protocol));
  EXPECT_THAT(Offer::decode({}), FailsWith(Errc::protocol));
}

TEST(IbWire, RefusalFitsEitherPortSpaceAndIsMadeSafe) {
  const Buffer bytes = encode_refusal({Errc::auth_failed, "\x1b" + std::string(500, 'x')});
  EXPECT_EQ(bytes.size(), 136U);
  const Error error = decode_refusal(bytes).value();
  EXPECT_EQ(error.code(), Errc::auth_failed);
  EXPECT_THAT(error.message(), testing::EndsWith(std::string(131, 'x')));
  EXPECT_EQ(error.message().find('\x1b'), std::string::npos);
  EXPECT_EQ(decode_refusal(encode_refusal(Errc::try_again)).value().code(), Errc::protocol);
  EXPECT_FALSE(decode_refusal(Buffer(148)));
}

TEST(XrcSteps, EveryEventInEveryState) {
  using namespace xrc;
  using enum State;
  using enum Action;
  const Step undo{error, roll_back};
  // A row for each state; in it `go`, `answered`, `requested`, `confirmed` and `failed`.
  using Table = std::array<std::array<Step, 5>, 6>;
  const auto ended = [](State state) {
    return std::to_array<Step>(
        {{state, none}, {state, none}, {state, Action::refuse}, {state, none}, {state, none}});
  };
  const Table connector{{
      {{{original_connecting, request}, undo, {unconnected, refuse}, undo, undo}},
      {{undo, {original_connected, resume}, {original_connecting, hold}, undo, undo}},
      {{undo, undo, {reciprocal_connecting, Action::accept}, undo, undo}},
      {{undo, undo, {reciprocal_connecting, refuse}, {connected, deliver}, undo}},
      ended(connected),
      ended(error),
  }};
  const Table acceptor{{
      {{undo, undo, {original_connecting, Action::accept}, undo, undo}},
      {{undo, undo, {original_connecting, refuse}, {original_connected, resume}, undo}},
      {{{reciprocal_connecting, request}, undo, {original_connected, refuse}, undo, undo}},
      {{undo, {connected, deliver}, {reciprocal_connecting, refuse}, undo, undo}},
      ended(connected),
      ended(error),
  }};
  for (std::size_t state = 0; state < connector.size(); ++state) {
    for (std::size_t event = 0; event < connector[state].size(); ++event) {
      SCOPED_TRACE(testing::Message() << "state " << state << ", event " << event);
      const auto from = [&](Role role) {
        return step(role, static_cast<State>(state), static_cast<Event>(event));
      };
      EXPECT_EQ(from(Role::connector), connector[state][event]);
      EXPECT_EQ(from(Role::acceptor), acceptor[state][event]);
    }
  }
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
