// Pauses, and devices that come and go.
#include <poll.h>

#include "tests/mlx5/end.hpp"

namespace vnic::test {
namespace {

/// With this exponent for the time that `near` waits for an acknowledgement.
void join(const End& near, const End& far, std::uint8_t timeout) {
  ibv_qp_attr path = far.path();
  path.timeout = timeout;
  aim(*near.qp, path);
  aim(*far.qp, near.path());
}

TEST(Pauses, HoldWorkBackForLongerThanACutMay) {
  const End near({.device = 0});
  const End far({.device = 1});
  join(near, far, 31);
  {
    const Outage pause("--pause mlx5_1", "--restore all");
    near.post(near.request(IBV_WR_RDMA_READ, far), 1 << 19);
    std::this_thread::sleep_for(std::chrono::milliseconds(150));
    EXPECT_TRUE(near.idle());
  }
  EXPECT_EQ(near.next().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(near.memory == far.memory);
  const auto start = std::chrono::steady_clock::now();
  tool("--pause all --for 100");
  near.post(near.request(IBV_WR_RDMA_READ, far), 8);
  EXPECT_EQ(near.next().status, IBV_WC_SUCCESS);
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(100));
}

TEST(Pauses, EndAQpWhoseOwnRetriesRunOut) {
  const End near({.device = 0});
  const End far({.device = 1});
  join(near, far, 8);
  const Outage pause("--pause mlx5_0", "--restore mlx5_0");
  near.post(near.request(IBV_WR_RDMA_READ, far), 8);
  EXPECT_EQ(near.next().status, IBV_WC_RETRY_EXC_ERR);
}

TEST(Reset, ADeviceAppearsAndComesBackWithoutItsOldObjects) {
  const End near({.device = 0});
  EXPECT_THROW(End({.device = 1}), std::system_error);
  tool("--add mlx5_1");
  const End old({.device = 1});
  join(near, old);
  tool("--remove mlx5_1");
  tool("--add mlx5_1");
  EXPECT_EQ(old.next_event(), IBV_EVENT_DEVICE_FATAL);
  for (const int fd : {old.context->async_fd, old.channel->fd}) {
    pollfd descriptor{fd, POLLIN, 0};
    EXPECT_EQ(poll(&descriptor, 1, 30'000), 1);
    EXPECT_EQ(descriptor.revents, POLLHUP);
  }
  EXPECT_EQ(ibv_alloc_pd(old.context.get()), nullptr);
  EXPECT_EQ(errno, EIO);
  near.post(near.request(IBV_WR_RDMA_READ, old), 8);
  EXPECT_EQ(near.next().status, IBV_WC_RETRY_EXC_ERR);

  const End again({.device = 0});
  const End fresh({.device = 1});
  join(again, fresh);
  again.post(again.request(IBV_WR_RDMA_READ, fresh), 8);
  EXPECT_EQ(again.next().status, IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace vnic::test
