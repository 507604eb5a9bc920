// Fabrics, hosts and ports that are less kind than the model's default. Each suite names the
// options of its host, which meson.build gives it.

#include "ib_pmd/modelled.hpp"

namespace railyard::test {
namespace {

Driver between(std::string_view connector, std::string_view acceptor) {
  Driver driver = mlx5("qp=auto");
  driver.connector_net = fmt::format("o2ib0({})", connector);
  driver.acceptor_net = fmt::format("o2ib0({})", acceptor);
  return driver;
}

ibv_qp_attr attributes_of(const End& end) {
  ibv_qp_attr got{};
  ibv_qp_init_attr ignored{};
  EXPECT_EQ(ibv_query_qp(pair_of(end).get(), &got, IBV_QP_PATH_MTU | IBV_QP_AV, &ignored), 0);
  return got;
}

std::vector<Link> lanes_by_index(Rig& rig, unsigned count) {
  std::vector<Link> links;
  for (rig.lane_index = 0; rig.lane_index < count; ++rig.lane_index) {
    links.push_back(rig.link());
  }
  return links;
}

void expect_full_frames_pass(Rig& rig, const Link& link) {
  const std::string_view frame = pattern(0, pmd::standard_frame_size);
  rig.send(link.near, frame);
  EXPECT_TRUE(rig.receive(link.far) == frame);
  rig.send(link.far, frame);
  EXPECT_TRUE(rig.receive(link.near) == frame);
}

void lose_discovery(Rig& rig) {
  rig.connector.context.state<ib::Hooks>().send_note = [](std::uint64_t, Bytes) {};
}

TEST(Mlx5Lanes, ShareAnXrcQueuePairOnlyWithThoseOfTheirIndex) {
  Rig rig(mlx5("qp=xrc"));
  const auto first = lanes_by_index(rig, 2);
  const auto second = lanes_by_index(rig, 2);
  EXPECT_NE(&pair_of(first[0].near), &pair_of(first[1].near));
  EXPECT_NE(&pair_of(first[0].far), &pair_of(first[1].far));
  EXPECT_EQ(&pair_of(first[1].near), &pair_of(second[1].near));
  EXPECT_EQ(&pair_of(first[1].far), &pair_of(second[1].far));
  expect_working(rig, second[1]);
  EXPECT_EQ(rig.connector.rail->describe().lanes, 1U);
}

TEST(Mlx5Lanes, AreMadeWhileDiscoveryIsDown) {
  for (const char* const settings : {"qp=rc", "qp=xrc"}) {
    Rig rig(mlx5(settings));
    lose_discovery(rig);
    expect_working(rig, rig.link());
  }
}

// --no-ip --switch 0,0,1,1 --speed ndr --grh-required --relaxed-only

TEST(TwoFabrics, NoLaneConnectsAcrossThem) {
  Rig rig(between("mlx5_0;timeout=14", "mlx5_2"));
  EXPECT_THAT(rig.connect(), FailsWith(Errc::unreachable, "on one fabric"));
  EXPECT_THAT(rig.tickets_shown, testing::IsEmpty());
  rig.until("the queue pairs to go",
            [] { return counter("mlx5_0", "qps") + counter("mlx5_2", "qps") == 0; });
}

TEST(TwoFabrics, OnlyAPrefixThatWasChosenMakesARailNear) {
  Rig rig(between("mlx5_0", "mlx5_1"));
  const auto distance_after = [&](const std::function<void(ib::Metadata&)>& change) {
    pmd::RailInfo peer = rig.acceptor.rail->describe();
    ib::Metadata metadata = ib::Metadata::decode(peer.metadata).value();
    change(metadata);
    peer.metadata = metadata.encode();
    return rig.connector.rail->distance_to(peer, rig.route()).value();
  };
  const unsigned unknown = distance_after([](ib::Metadata&) {});
  EXPECT_GT(unknown, 0U);
  EXPECT_GT(distance_after([](ib::Metadata& peer) { ++peer.gid.bytes[7]; }), unknown);
  EXPECT_GT(distance_after([](ib::Metadata& peer) { ++peer.manager_lid; }), unknown);
}

TEST(TwoFabrics, NdrTakesTwoLanesWithLidsOfTheirOwn) {
  Rig rig(between("mlx5_2", "mlx5_3"));
  ASSERT_EQ(rig.connector.rail->describe().lanes, 2U);
  const auto links = lanes_by_index(rig, 2);
  EXPECT_NE(attributes_of(links[0].near).ah_attr.dlid, attributes_of(links[1].near).ah_attr.dlid);
  EXPECT_NE(attributes_of(links[0].far).ah_attr.dlid, attributes_of(links[1].far).ah_attr.dlid);
  expect_working(rig, links[1]);
  rig.until("the scouts to go",
            [] { return counter("mlx5_2", "qps") == 2 && counter("mlx5_3", "qps") == 2; });
}

// --one-ip-subnet, where rdma_cm takes requests only on mlx5_0

TEST(OneSubnet, EveryPortConnectsToEveryOther) {
  for (const std::string settings : {";qp=rc", ";qp=xrc"}) {
    for (const auto& [from, to] :
         {std::pair("mlx5_0", "mlx5_1"), {"mlx5_1", "mlx5_0"}, {"mlx5_1", "mlx5_2"}}) {
      SCOPED_TRACE(fmt::format("{} to {}{}", from, to, settings));
      Rig rig(between(from + settings, to + settings));
      expect_working(rig, rig.link());
      EXPECT_EQ(rig.tickets_shown.size(), 1U) << "a ticket is good only once";
    }
  }
}

TEST(OneSubnet, ARefusalStillCarriesItsReason) {
  Rig rig(between("mlx5_0", "mlx5_1"));
  rig.acceptor.context.admit = [](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
    return Error(Errc::rejected, "not you");
  };
  EXPECT_THAT(rig.connect(), FailsWith(Errc::rejected, "not you"));
}

TEST(OneSubnet, WithoutDiscoveryTheErrorIsThatOfRdmaCm) {
  Rig rig(between("mlx5_0", "mlx5_1"));
  lose_discovery(rig);
  rig.connector.context.connect_timeout = std::chrono::milliseconds(100);
  EXPECT_THAT(rig.connect(), FailsWith(Errc::unreachable, "nothing accepts there"));
}

// --roce --gid-holes 3 --mtu 4096,1024,4096,4096, with and without --virtual-function

class Roce : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Either, Roce, testing::Values(";qp=rc", ";qp=xrc"));

TEST_P(Roce, TakesTheSmallerOfThePortsMtus) {
  for (const auto& [from, to] : {std::pair("mlx5_0", "mlx5_1"), {"mlx5_1", "mlx5_0"}}) {
    Rig rig(between(from + GetParam(), to + GetParam()));
    const Link link = rig.link();
    EXPECT_EQ(attributes_of(link.near).path_mtu, IBV_MTU_1024);
    EXPECT_EQ(attributes_of(link.far).path_mtu, IBV_MTU_1024);
    expect_full_frames_pass(rig, link);
  }
}

TEST_P(Roce, UsesVersionTwoAndASourcePortForEachLane) {
  constexpr unsigned version_two_ipv4 = 6;
  constexpr unsigned lanes = 4;
  Rig rig(between("mlx5_2" + GetParam(), "mlx5_3" + GetParam()));
  EXPECT_THAT(rig.connector.rail->describe().nid.address, testing::StartsWith("10."));
  const auto links = lanes_by_index(rig, lanes);
  for (unsigned index = 0; index < lanes; ++index) {
    for (const End* const end : {&links[index].near, &links[index].far}) {
      const ibv_global_route route = attributes_of(*end).ah_attr.grh;
      EXPECT_EQ(route.sgid_index, version_two_ipv4);
      EXPECT_GT(route.hop_limit, 1);
      EXPECT_EQ(ibv_flow_label_to_udp_sport(route.flow_label) % pmd::max_lanes_per_pair, index);
    }
  }
  expect_full_frames_pass(rig, links.back());
}

TEST_P(Roce, VersionsDoNotMix) {
  Rig rig(between("mlx5_2;gid_index=5" + GetParam(), "mlx5_3" + GetParam()));
  EXPECT_THAT(rig.connect(), FailsWith(Errc::unreachable, "RoCE version"));
}

// --roce --bond 2

TEST(Bond, TakesALaneForEachMember) {
  Rig rig(between("bond0", "bond1"));
  ASSERT_EQ(rig.connector.rail->describe().lanes, 2U);
  for (const Link& link : lanes_by_index(rig, 2)) {
    expect_working(rig, link);
  }
}

}  // namespace
}  // namespace railyard::test
