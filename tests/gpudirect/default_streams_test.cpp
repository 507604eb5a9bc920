// Waiting for a stream whose handle means another one on each GPU.

#include "gpudirect/application.hpp"

namespace railyard::test {
namespace {

class GpuDefaultStreams : public GpuPair {
 protected:
  static constexpr std::size_t size = 4 * kib;

  /// Gives an operation that does not wait the time to end.
  static void make_calls(const Session& over) {
    for (int count = 0; count < 20; ++count) {
      must(over.call_and_wait(echo, {}, after(patience)));
    }
  }
};
INSTANTIATE_TEST_SUITE_P(On, GpuDefaultStreams, testing::Values(all_nets().front()), name_of);

TEST_P(GpuDefaultStreams, AreThoseOfTheBuffersGpuWhicheverIsCurrent) {
  APPLIES_IF(stand_in());
  start_and_connect();
  const Session other = must(client->worker.connect(server->node.address()));
  const Allocation source(Kind::plain, size, 1);
  const Region local = must(client->node.register_memory(source.bytes()));
  const Region remote = must(server->node.allocate(size));
  const Key key = remote.key();
  unsigned char value = 0;
  for (CUstream stream : {CUstream{}, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) {
    for (const bool puts : {false, true}) {
      const HeldStream filling(1, stream);
      CU(cuMemsetD8Async, source.address(), ++value, size, stream);
      const HeldStream unrelated(0, stream);
      Precondition filled = must(cuda::after_stream(stream));
      Ending ending;
      if (puts) {
        must(session.put({&local, 0, &key, 0, size},
                         {ending.callback(), no_deadline, {}, std::move(filled)}));
      } else {
        must(session.send(
            inbox, source.bytes(),
            {ending.callback(), no_deadline, [inner = std::move(filled)] { return inner(); }}));
      }
      make_calls(other);
      EXPECT_FALSE(ending.status);
      filling.open();
      EXPECT_THAT(wait(ending), Succeeds());
      EXPECT_TRUE(same(puts ? Bytes(remote.bytes()) : Bytes(server->received.back()),
                       Data(size, std::byte{value})));
    }
  }
}

TEST_P(GpuDefaultStreams, AreThoseOfEveryGpuForHostMemoryEvenWithNoneCurrent) {
  APPLIES_IF(stand_in());
  start_and_connect();
  const Session other = must(client->worker.connect(server->node.address()));
  const Allocation source(Kind::pinned, Data(size), 0);
  for (const bool has_context : {true, false}) {
    const HeldStream filling(1, nullptr);
    const unsigned char value = has_context ? 7 : 8;
    CU(cuMemsetD8Async, source.address(), value, size, nullptr);
    has_context ? use_gpu(0) : CU(cuCtxSetCurrent, nullptr);
    Ending ending;
    must(session.send(inbox, source.bytes(),
                      {ending.callback(), no_deadline, must(cuda::after_stream(nullptr))}));
    make_calls(other);
    filling.open();
    must(wait(ending));
    EXPECT_TRUE(server->received.back() == Data(size, std::byte{value}));
  }
}

TEST_P(GpuDefaultStreams, LeaveACaptureAloneAndFailOnlyWhatLiesOnItsGpu) {
  APPLIES_IF(stand_in());
  start_and_connect();
  const Allocation captured(Kind::plain, size, 0);
  const Allocation elsewhere(Kind::plain, size, 1);
  const auto send = [&](const Allocation& source) {
    Ending ending;
    must(session.send(inbox, source.bytes(),
                      {ending.callback(), no_deadline, must(cuda::after_stream(nullptr))}));
    return wait(ending);
  };
  stand_in()->set("capturing", "1");
  EXPECT_THAT(send(elsewhere), Succeeds());
  EXPECT_THAT(send(captured), FailsWith(Errc::invalid_argument, "capture"));
  stand_in()->set("capturing", "0");
}

}  // namespace
}  // namespace railyard::test
