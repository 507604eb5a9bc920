// A process that starts without CUDA, with the stand-in libcuda within its reach.

#include <cuda.h>
#include <dlfcn.h>

#include "memory/providers.hpp"
#include "node/rig.hpp"
#include "rigs/cuda/control.hpp"

namespace railyard::test {
namespace {

TEST(HostOnly, KeepsTheShortestSendWithGpuMemoryOffAndOnlyEmptyMessages) {
  End end(Overrides{{"net", "shm"}, {"gpu-memory", "off"}});
  must(must(end.worker.connect(end.node.address())).send(inbox, {}));
  EXPECT_FALSE(may_have_devices());
}

TEST(HostOnly, NeverLoadsCudaAndNoticesWhenTheProgramDoes) {
  End end(Overrides{{"net", "shm"}});
  const Session session = must(end.worker.connect(end.node.address()));
  Data host = pattern(100 * kib, 1);
  const Region region = must(end.node.register_memory(host));
  must(session.send_and_wait(inbox, host, after(patience)));
  EXPECT_EQ(::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), nullptr);
  EXPECT_FALSE(may_have_devices());
  EXPECT_THAT(must(end.node.status()).gpus, testing::IsEmpty());

  void* const library = ::dlopen("libcuda.so.1", RTLD_NOW);
  ASSERT_NE(library, nullptr);
  must(session.send_and_wait(inbox, as_bytes("before cuInit"), after(patience)));
  const auto call = [library]<class Call>(Call*, const char* name, auto... arguments) {
    EXPECT_EQ(reinterpret_cast<Call*>(::dlsym(library, name))(arguments...), CUDA_SUCCESS) << name;
  };
  CUcontext context = nullptr;
  CUdeviceptr memory = 0;
  call(decltype (&cuInit)(), "cuInit", 0U);
  call(decltype (&cuDevicePrimaryCtxRetain)(), "cuDevicePrimaryCtxRetain", &context, 0);
  call(decltype (&cuCtxSetCurrent)(), "cuCtxSetCurrent", context);
  call(decltype (&cuMemAlloc)(), "cuMemAlloc_v2", &memory, 1U);
  call(decltype (&cuMemsetD8)(), "cuMemsetD8_v2", memory, std::uint8_t{'x'}, 1U);
  call(decltype (&cuCtxSynchronize)(), "cuCtxSynchronize");
  must(session.send(inbox, {reinterpret_cast<const std::byte*>(memory), 1}));
  must(session.flush_and_wait(after(patience)));
  EXPECT_EQ(as_text(end.received.back()), "x");

  const auto count = cuda_stand_in::Control::find().value().count;
  const std::uint64_t questions = count("cuPointerGetAttributes");
  EXPECT_GT(questions, 0);
  must(session.send_and_wait(inbox, region.bytes(), after(patience)));
  must(session.send(inbox, as_bytes("a constant"), on_host));
  EXPECT_EQ(count("cuPointerGetAttributes"), questions);
}

}  // namespace
}  // namespace railyard::test
