#include <future>

#include "tests/gpu.hpp"

namespace cuda_stand_in::test {
namespace {

/// Far more queries than any work needs.
CUresult after_queries(CUstream stream) {
  for (int i = 0; i < 50; ++i) {
    cuStreamQuery(stream);
  }
  return cuStreamQuery(stream);
}

TEST_F(Gpu, ACopyReadsAndWritesOnlyWhenItCompletes) {
  const CUdeviceptr memory = filled(8, 1);
  std::uint8_t* const host = pinned(16, 2);
  EXPECT_CU(cuMemcpyAsync(memory, address_of(host), 8, stream));
  EXPECT_CU(cuMemcpyAsync(address_of(host + 8), memory, 8, stream));
  EXPECT_EQ(contents(memory, 8), Bytes(8, 1));
  host[0] = 3;
  control.hold(true);
  EXPECT_EQ(after_queries(stream), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(host[8], 2);
  control.hold(false);
  EXPECT_CU(after_queries(stream));
  EXPECT_EQ(host[8], 3);
}

TEST_F(Gpu, PageableMemoryIsDoneWithOnReturn) {
  const CUdeviceptr memory = filled(8, 1);
  Bytes host(8, 2);
  EXPECT_CU(cuMemcpyAsync(memory, address_of(host.data()), 8, stream));
  host.assign(8, 3);
  EXPECT_CU(cuMemcpyAsync(address_of(host.data()), memory, 8, stream));
  EXPECT_EQ(host, Bytes(8, 2));
}

TEST_F(Gpu, ASynchronousCallWaitsOnlyWithSyncMemops) {
  const CUdeviceptr memory = filled(8, 1);
  const std::uint64_t before = control.count("bytes_set");
  EXPECT_CU(cuMemsetD8(memory, 2, 8));
  EXPECT_EQ(control.count("bytes_set"), before);
  EXPECT_CU(cuCtxSetFlags(CU_CTX_SYNC_MEMOPS));
  EXPECT_CU(cuMemsetD8(memory, 3, 8));
  EXPECT_EQ(control.count("bytes_set"), before + 16);
}

TEST_F(Gpu, AValueHoldsBackItsStreamAndTheLegacyOne) {
  CUstream blocking = nullptr;
  EXPECT_CU(cuStreamCreate(&blocking, CU_STREAM_DEFAULT));
  const CUdeviceptr memory = filled(8, 1);
  auto* const gate = reinterpret_cast<std::uint32_t*>(pinned(4, 0));
  std::promise<void> ran;
  EXPECT_CU(cuStreamWaitValue32(blocking, address_of(gate), 1, CU_STREAM_WAIT_VALUE_GEQ));
  EXPECT_CU(cuLaunchHostFunc(
      blocking, [](void* promise) { static_cast<std::promise<void>*>(promise)->set_value(); },
      &ran));
  EXPECT_CU(cuMemsetD8Async(memory, 2, 8, nullptr));
  EXPECT_EQ(after_queries(nullptr), CUDA_ERROR_NOT_READY);
  std::atomic_ref(*gate).store(2);
  ran.get_future().wait();
  EXPECT_EQ(contents(memory, 8), Bytes(8, 2));
}

TEST_F(Gpu, AnEventBelongsToItsContext) {
  CUcontext other = nullptr;
  CUevent event = nullptr;
  EXPECT_CU(cuDevicePrimaryCtxRetain(&other, 1));
  EXPECT_CU(cuCtxPushCurrent(other));
  EXPECT_CU(cuEventCreate(&event, 0));
  EXPECT_EQ(cuEventRecord(event, stream), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_CU(cuEventRecord(event, nullptr));
  EXPECT_CU(cuCtxPopCurrent(nullptr));
  EXPECT_CU(cuDevicePrimaryCtxRelease(1));
  EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_INVALID_HANDLE);
}

TEST_F(Gpu, ACopyFailsHalfWayAndItsContextWithIt) {
  const CUdeviceptr memory = filled(4, 1);
  control.fail("completion", 0, 1, CUDA_ERROR_ECC_UNCORRECTABLE);
  EXPECT_CU(cuMemsetD8Async(memory, 2, 4, stream));
  EXPECT_EQ(after_queries(stream), CUDA_ERROR_ECC_UNCORRECTABLE);
  EXPECT_EQ(cuMemsetD8(memory, 3, 4), CUDA_ERROR_ECC_UNCORRECTABLE);
  control.heal();
  EXPECT_EQ(contents(memory, 4), (Bytes{2, 2, 1, 1}));
}

TEST_F(Gpu, FreeingWaitsForACopy) {
  const CUdeviceptr memory = filled(8, 1);
  std::uint8_t* const host = pinned(8, 2);
  const std::uint64_t before = control.count("frees_under_copy");
  EXPECT_CU(cuMemcpyAsync(address_of(host), memory, 8, stream));
  EXPECT_CU(cuMemFree(memory));
  EXPECT_EQ(host[7], 1);
  EXPECT_EQ(control.count("frees_under_copy"), before + 1);
}

}  // namespace
}  // namespace cuda_stand_in::test
