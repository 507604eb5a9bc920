// Writes that reach memory after their acknowledgement.
#include "tests/mlx5/end.hpp"

namespace vnic::test {
namespace {

constexpr std::size_t watched = 100;

/// On this host a write waits for ten minutes.
struct LateWrites : testing::Test {
  LateWrites() {
    join(near, far);
    join(other_near, other_far);
    finish(near, IBV_WR_RDMA_WRITE, far, watched + 1);
    EXPECT_FALSE(has_landed());
  }

  static void finish(const End& from, ibv_wr_opcode opcode, const End& to, std::uint32_t length) {
    ibv_send_wr request = from.request(opcode, to);
    ibv_sge buffer = from.part(0, length);
    request.sg_list = &buffer;
    request.num_sge = length > 0 ? 1 : 0;
    ibv_send_wr* bad = nullptr;
    ASSERT_EQ(ibv_post_send(from.qp.get(), &request, &bad), 0);
    ASSERT_EQ(from.next().status, IBV_WC_SUCCESS);
  }

  [[nodiscard]] bool has_landed() const { return far.memory[watched] == near.memory[watched]; }

  End near{{.device = 0}};
  End far{{.device = 1}};
  End other_near{{.device = 0}};
  End other_far{{.device = 1}};
};

TEST_F(LateWrites, LandBeforeAReceiveOnTheirOwnQp) {
  other_far.receive(0);
  finish(other_near, IBV_WR_SEND, other_far, 1);
  EXPECT_FALSE(has_landed());
  far.receive(0);
  finish(near, IBV_WR_SEND, far, 1);
  ASSERT_EQ(far.next().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(has_landed());
}

TEST_F(LateWrites, LandBeforeTheirDeviceReadsAByte) {
  finish(near, IBV_WR_RDMA_READ, far, 0);
  finish(other_far, IBV_WR_RDMA_READ, other_near, 1);
  EXPECT_FALSE(has_landed());
  finish(other_near, IBV_WR_RDMA_READ, other_far, 1);
  EXPECT_TRUE(has_landed());
}

TEST_F(LateWrites, LandBeforeTheirKeyIsGone) {
  far.mr.reset();
  EXPECT_TRUE(has_landed());
}

TEST_F(LateWrites, LandBeforeTheirQpIsGone) {
  far.qp.reset();
  EXPECT_TRUE(has_landed());
}

TEST_F(LateWrites, KeepTheirOrderUnlessTheRegionIsRelaxed) {
  const auto ends_in_order = [&] {
    for (std::uint8_t value = 0; value < 20; ++value) {
      near.memory[0] = value;
      finish(near, IBV_WR_RDMA_WRITE, far, 1);
    }
    finish(other_near, IBV_WR_RDMA_READ, other_far, 1);
    return far.memory[0] == near.memory[0];
  };
  EXPECT_TRUE(ends_in_order());
  far.mr = own(ibv_reg_mr(far.pd.get(), far.memory.data(), far.memory.size(),
                          IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                              unsigned{IBV_ACCESS_RELAXED_ORDERING}),
               ibv_dereg_mr);
  await([&] { return !ends_in_order(); });
}

TEST(Writes, LandByThemselvesAfterAWhile) {
  const End near({.device = 0});
  const End far({.device = 1});
  join(near, far);
  const auto before = figure(1, "late_writes");
  near.post(near.request(IBV_WR_RDMA_WRITE, far), watched + 1);
  ASSERT_EQ(near.next().status, IBV_WC_SUCCESS);
  EXPECT_EQ(figure(1, "late_writes"), before + 1);
  await([&] { return far.idle() && far.memory[watched] == near.memory[watched]; });
}

TEST(RelaxedOnly, FirmwareRefusesStrictOrder) {
  const auto context = open_device(0);
  const auto pd = own(ibv_alloc_pd(context.get()), ibv_dealloc_pd);
  char byte = 0;
  EXPECT_EQ(ibv_reg_mr(pd.get(), &byte, 1, 0), nullptr);
  EXPECT_EQ(errno, EOPNOTSUPP);
  own(ibv_reg_mr(pd.get(), &byte, 1, unsigned{IBV_ACCESS_RELAXED_ORDERING}), ibv_dereg_mr);
  EXPECT_EQ(figure(0, "relaxed_registrations"), 1);
}

}  // namespace
}  // namespace vnic::test
