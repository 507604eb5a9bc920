// Ports of other kinds than the plain InfiniBand one.
#include <net/if.h>

#include <fstream>

#include "tests/mlx5/end.hpp"

namespace vnic::test {
namespace {

ibv_port_attr port_of(const End& end) {
  ibv_port_attr port{};
  EXPECT_EQ(ibv_query_port(end.context.get(), 1, &port), 0);
  return port;
}

/// What leads to `to` by GID, from the entry of the same number.
ibv_qp_attr routed(const End& to, std::uint8_t index, ibv_mtu mtu = IBV_MTU_1024) {
  ibv_qp_attr path = to.path();
  path.path_mtu = mtu;
  path.ah_attr.is_global = 1;
  path.ah_attr.grh.sgid_index = index;
  EXPECT_EQ(ibv_query_gid(to.context.get(), 1, index, &path.ah_attr.grh.dgid), 0);
  return path;
}

int refusal_of(const End& end, ibv_qp_attr path) {
  return ibv_modify_qp(end.qp.get(), &path, rtr_mask);
}

/// Device 0 has an active MTU of 4096, and device 1 of 1024. The tables have two holes.
struct Roce : testing::Test {
  [[nodiscard]] ibv_wc_status write(std::uint32_t length) const {
    near.post(near.request(IBV_WR_RDMA_WRITE, far), length);
    return near.next().status;
  }

  End near{{.device = 0}};
  End far{{.device = 1}};
};

TEST_F(Roce, APortHasATableOfGidsAndNoLid) {
  const ibv_port_attr port = port_of(far);
  EXPECT_EQ(std::tuple(port.link_layer, port.lid, port.active_mtu),
            std::tuple(IBV_LINK_LAYER_ETHERNET, 0, IBV_MTU_1024));
  std::array<ibv_gid_entry, 8> table{};
  ASSERT_EQ(ibv_query_gid_table(far.context.get(), table.data(), table.size(), 0), 4);
  for (std::size_t i = 0; const unsigned index : {0U, 1U, 4U, 5U}) {
    const ibv_gid_entry& entry = table.at(i++);
    EXPECT_EQ(entry.gid_index, index);
    EXPECT_EQ(entry.gid_type, index % 2 == 0 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2);
    EXPECT_EQ(entry.gid.raw[0], index < 2 ? 0xfe : 0);
    std::array<char, IF_NAMESIZE> name{};
    EXPECT_STREQ(if_indextoname(entry.ndev_ifindex, name.data()), "bond1");
  }
  EXPECT_EQ(ibv_query_gid_ex(far.context.get(), 1, 2, table.data(), 0), ENODATA);
}

TEST_F(Roce, ABondNamesItsMembersAndShowsTheSpeedOfOne) {
  const auto line_of = [](const std::string& file) {
    std::string line;
    std::getline(std::ifstream("/sys/class/net/" + file), line);
    return line;
  };
  EXPECT_EQ(line_of("bond1/bonding/slaves"), "roce1p0 roce1p1");
  EXPECT_EQ(line_of("bond1/bonding/ad_num_ports"), "2");
  EXPECT_EQ(line_of("bond1/speed"), "800000");
  EXPECT_EQ(line_of("roce1p1/speed"), "400000");
  EXPECT_EQ(port_of(near).active_speed, 64);
  EXPECT_EQ(port_of(far).active_speed, 128);
}

TEST_F(Roce, APathNeedsGidsOfOneFamilyAndANeighbour) {
  EXPECT_EQ(refusal_of(near, far.path()), EINVAL);
  ibv_qp_attr path = routed(far, 5);
  path.ah_attr.grh.sgid_index = 2;
  EXPECT_EQ(refusal_of(near, path), ENODATA);
  path.ah_attr.grh.sgid_index = 1;
  EXPECT_EQ(refusal_of(near, path), EINVAL);
  path = routed(far, 5);
  own(ibv_create_ah(near.pd.get(), &path.ah_attr), ibv_destroy_ah);
  const Outage cut("--cut mlx5_1", "--restore mlx5_1");
  EXPECT_EQ(refusal_of(near, path), ETIMEDOUT);
  EXPECT_EQ(ibv_create_ah(near.pd.get(), &path.ah_attr), nullptr);
  EXPECT_EQ(errno, ETIMEDOUT);
}

TEST_F(Roce, BothEndsMustUseOneVersion) {
  aim(*near.qp, routed(far, 4));
  aim(*far.qp, routed(near, 5));
  EXPECT_EQ(write(8), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Roce, APacketIsDroppedIfItIsLongerThanEitherPortsMtu) {
  aim(*near.qp, routed(far, 5, IBV_MTU_4096));
  aim(*far.qp, routed(near, 5, IBV_MTU_4096));
  EXPECT_EQ(write(1024), IBV_WC_SUCCESS);
  EXPECT_EQ(write(1025), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Roce, BothEndsMustCutMessagesAlike) {
  aim(*near.qp, routed(far, 1, IBV_MTU_512));
  aim(*far.qp, routed(near, 1, IBV_MTU_1024));
  EXPECT_EQ(write(512), IBV_WC_SUCCESS);
  EXPECT_EQ(write(513), IBV_WC_REM_INV_REQ_ERR);
}

TEST(VirtualFunction, HasNoNodeGuidAndNeedsARoutingHeader) {
  const End near({.device = 0});
  const End far({.device = 1});
  EXPECT_EQ(ibv_get_device_guid(near.context->device), 0);
  EXPECT_EQ(port_of(near).flags, IBV_QPF_GRH_REQUIRED);
  EXPECT_EQ(refusal_of(near, far.path()), EINVAL);
  aim(*near.qp, routed(far, 0));
  aim(*far.qp, routed(near, 0));
  near.post(near.request(IBV_WR_RDMA_READ, far), 1 << 19);
  EXPECT_EQ(near.next().status, IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace vnic::test
