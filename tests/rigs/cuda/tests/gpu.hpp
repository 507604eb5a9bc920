// A test on GPU 0 of the stand-in. Releasing the context afterwards frees what it made.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <vector>

#include <gtest/gtest.h>

#include "control.hpp"

#define EXPECT_CU(call) EXPECT_EQ(call, CUDA_SUCCESS)

namespace cuda_stand_in::test {

using Bytes = std::vector<std::uint8_t>;

inline constexpr std::size_t page = 4096;
inline constexpr std::size_t chunk = 2 << 20;

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

class Gpu : public testing::Test {
 public:
  Gpu() {
    EXPECT_CU(cuInit(0));
    EXPECT_CU(cuDevicePrimaryCtxRetain(&context, 0));
    EXPECT_CU(cuCtxPushCurrent(context));
    EXPECT_CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  }

  ~Gpu() override {
    control.heal();
    EXPECT_CU(cuCtxPopCurrent(nullptr));
    EXPECT_CU(cuDevicePrimaryCtxRelease(0));
  }

 protected:
  static CUdeviceptr filled(std::size_t size, std::uint8_t value) {
    CUdeviceptr memory = 0;
    EXPECT_CU(cuMemAlloc(&memory, size));
    EXPECT_CU(cuMemsetD8(memory, value, size));
    EXPECT_CU(cuCtxSynchronize());
    return memory;
  }

  static std::uint8_t* pinned(std::size_t size, std::uint8_t value) {
    void* memory = nullptr;
    EXPECT_CU(cuMemHostAlloc(&memory, size, 0));
    std::fill_n(static_cast<std::uint8_t*>(memory), size, value);
    return static_cast<std::uint8_t*>(memory);
  }

  /// Two chunks, at the start of a reservation for three.
  static CUdeviceptr two_chunks(bool rdma_capable) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.allocFlags.gpuDirectRDMACapable = rdma_capable ? 1 : 0;
    CUdeviceptr base = 0;
    EXPECT_CU(cuMemAddressReserve(&base, 3 * chunk, 0, 0, 0));
    for (const CUdeviceptr at : {base, base + chunk}) {
      CUmemGenericAllocationHandle handle = 0;
      EXPECT_CU(cuMemCreate(&handle, chunk, &properties, 0));
      EXPECT_CU(cuMemMap(at, chunk, 0, handle, 0));
      EXPECT_CU(cuMemRelease(handle));
    }
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    EXPECT_CU(cuMemSetAccess(base, 2 * chunk, &access, 1));
    return base;
  }

  static Bytes contents(CUdeviceptr memory, std::size_t size) {
    Bytes bytes(size);
    EXPECT_CU(cuMemcpyDtoH(bytes.data(), memory, size));
    return bytes;
  }

  /// -1 if it is refused.
  static int dma_buf(CUdeviceptr memory, std::size_t size) {
    int fd = -1;
    cuMemGetHandleForAddressRange(&fd, memory, size, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    return fd;
  }

  Control control = Control::find().value();
  CUcontext context = nullptr;
  CUstream stream = nullptr;
};

}  // namespace cuda_stand_in::test
