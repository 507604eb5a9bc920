// Calls that may wait for running kernels, and their errors. The test's thread polls the workers
// and ends the kernels, so a poll that waited for one would never return.

#include "gpudirect/application.hpp"

namespace railyard::test {
namespace {

class GpuKernels : public GpuPair {
 protected:
  static constexpr std::size_t size = 2 * mib;

  static std::uint64_t count(const char* name) { return stand_in()->count(name); }

  /// Stages the buffer to the server's host, and other bytes back.
  void expect_round_trip(const Allocation& near, const Region& local) {
    const Region remote = must(server->node.allocate(size));
    const Key key = remote.key();
    const Data before = near.read();
    must(session.put_and_wait({&local, 0, &key, 0, size}, after(patience)));
    EXPECT_TRUE(same(remote.bytes(), before));
    const Data later = pattern(size, ++seed);
    std::ranges::copy(later, remote.bytes().begin());
    must(session.get_and_wait({&local, 0, &key, 0, size}, after(patience)));
    EXPECT_TRUE(near.read() == later);
  }

  std::uint64_t seed = 1;
};
INSTANTIATE_TEST_SUITE_P(On, GpuKernels, testing::Values(all_nets().front()), name_of);

TEST_P(GpuKernels, StagingGoesOnWhilePinningWaitsForOne) {
  APPLIES_IF(stand_in());
  start_and_connect({{"gpu-memory", "staged"}});
  const int gpu = unused_gpu();
  const Allocation near(Kind::plain, pattern(size, 1), gpu);
  const Region local = must(client->node.register_memory(near.bytes()));
  const HeldStream kernel(gpu);
  expect_round_trip(near, local);
  until([] { return count("calls_behind_kernels") == 1; });
  expect_round_trip(near, local);

  kernel.open();
  until([&] {
    const std::uint64_t before = count("pageable_async_copies");
    expect_round_trip(near, local);
    return count("pageable_async_copies") == before;
  });
}

TEST_P(GpuKernels, WithoutPinnedMemoryStagingStillWorksAndSaysWhy) {
  APPLIES_IF(stand_in());
  start_and_connect({{"gpu-memory", "staged"}});
  const Warnings warnings;
  const Allocation near(Kind::plain, pattern(size, 1), unused_gpu());
  const Region local = must(client->node.register_memory(near.bytes()));
  stand_in()->fail("cuMemHostAlloc", 0, cuda_stand_in::forever, CUDA_ERROR_OUT_OF_MEMORY);
  expect_round_trip(near, local);
  until([&] { return warnings.have("cannot pin host memory: CUDA_ERROR_OUT_OF_MEMORY"); });
  const std::uint64_t before = count("pageable_async_copies");
  expect_round_trip(near, local);
  EXPECT_GT(count("pageable_async_copies"), before);
}

TEST_P(GpuKernels, MemoryThatAPollLetsGoOfIsFreedAfterOne) {
  APPLIES_IF(stand_in());
  start_and_connect();
  const Region remote = must(server->node.allocate(size));
  const Key key = remote.key();
  const std::uint64_t before = count("allocations");
  Region in_handler = must(server->node.allocate_on("cuda:0", size));
  Region in_use = must(client->node.allocate_on("cuda:0", size));
  const HeldStream kernel;
  server->worker.on_message(inbox, [&](const Message&) { in_handler = {}; });
  must(session.send_and_wait(inbox, {}, after(patience)));
  Ending ending;
  must(session.put({&in_use, 0, &key, 0, size},
                   {ending.callback(), no_deadline, {}, must(cuda::after_stream(kernel.get()))}));
  in_use = {};
  EXPECT_THAT(wait(ending), FailsWith(Errc::cancelled));
  until([] { return count("calls_behind_kernels") == 1; });
  must(session.call_and_wait(echo, {}, after(patience)));
  EXPECT_EQ(count("allocations"), before + 2);
  kernel.open();
  until([&] { return count("allocations") == before; });
}

TEST_P(GpuKernels, OutsideAPollMemoryIsFreedAtOnceOrTheErrorIsLogged) {
  APPLIES_IF(stand_in());
  start();
  const Warnings warnings;
  const std::uint64_t before = count("allocations");
  must(client->node.allocate_on("cuda:0", kib));
  EXPECT_EQ(count("allocations"), before);
  stand_in()->fail("cuMemFree", 0, 1, CUDA_ERROR_UNKNOWN);
  must(client->node.allocate_on("cuda:0", kib));
  until([&] { return warnings.have("cannot free GPU memory: CUDA_ERROR_UNKNOWN"); });
}

}  // namespace
}  // namespace railyard::test
