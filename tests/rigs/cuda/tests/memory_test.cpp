#include <sys/mman.h>

#include <csignal>
#include <thread>

#include "tests/gpu.hpp"

namespace cuda_stand_in::test {
namespace {

std::uint64_t attribute(CUpointer_attribute name, CUdeviceptr address) {
  std::uint64_t value = 0;
  void* room = &value;
  EXPECT_CU(cuPointerGetAttributes(1, &name, &room, address));
  return value;
}

// Each death test of this style is a new process, which reads the environment afresh.
TEST(Start, FollowsTheEnvironment) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto start_with = [](const char* name, const char* value) {
    setenv(name, value, 1);
    int count = 0;
    const bool refused = cuDeviceGetCount(&count) == CUDA_ERROR_NOT_INITIALIZED;
    const CUresult result = cuInit(0);
    std::array<char, 16> address{};
    cuDeviceGetPCIBusId(address.data(), address.size(), 1);
    std::fputs(address.data(), stderr);
    _exit(refused ? static_cast<int>(result) : 255);
  };
  using testing::ExitedWithCode;
  EXPECT_EXIT(start_with("CUDA_STAND_IN_GPUS", "0"), ExitedWithCode(CUDA_ERROR_NO_DEVICE), "");
  EXPECT_EXIT(start_with("CUDA_STAND_IN_FAIL", "cuInit:0:1:2"), ExitedWithCode(2), "");
  EXPECT_EXIT(start_with("CUDA_STAND_IN_PCI", "0000:53:00.0,0000:ca:00.0"), ExitedWithCode(0),
              "0000:CA:00.0");
  EXPECT_DEATH(start_with("CUDA_STAND_IN_IPC", "yes"), "ipc needs a number");
  EXPECT_DEATH(Control::find()->count("cuMemAloc"), "no function or counter");
}

TEST_F(Gpu, TheCpuCannotTouchDeviceMemory) {
  auto* const memory = reinterpret_cast<char*>(filled(64, 1));
  const int file = memfd_create("sink", 0);
  EXPECT_EQ(write(file, memory, 1), -1);
  EXPECT_EQ(errno, EFAULT);
  close(file);
  const auto touch = [memory] {
    std::signal(SIGSEGV, SIG_DFL);  // not a sanitizer's
    *static_cast<volatile char*>(memory) = 0;
  };
  EXPECT_EXIT(touch(), testing::KilledBySignal(SIGSEGV), "");

  CUdeviceptr managed = 0;
  EXPECT_CU(cuMemAllocManaged(&managed, page, CU_MEM_ATTACH_GLOBAL));
  *reinterpret_cast<char*>(managed) = 7;
  EXPECT_EQ(contents(managed, 1), Bytes{7});
  EXPECT_EQ(attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED, managed), 1);
  EXPECT_EQ(dma_buf(managed, page), -1);
}

TEST_F(Gpu, AnAddressComesBackWithANewIdAndJunk) {
  const CUdeviceptr first = filled(100, 0);
  const std::uint64_t id = attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, first + 99);
  EXPECT_EQ(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, first), CU_MEMORYTYPE_DEVICE);
  EXPECT_EQ(cuMemsetD8(first + 1, 0, 100), CUDA_ERROR_INVALID_VALUE);
  EXPECT_CU(cuMemFree(first));
  EXPECT_EQ(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, first), 0);
  CUdeviceptr second = 0;
  EXPECT_CU(cuMemAlloc(&second, 100));
  EXPECT_EQ(second, first);
  EXPECT_GT(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, second), id);
  EXPECT_EQ(std::ranges::count(contents(second, 100), 0), 0);
}

TEST_F(Gpu, AContextIsCurrentInOneThread) {
  const std::uint64_t misuse = control.count("misuse");
  std::thread([] {
    CUdeviceptr memory = 0;
    EXPECT_EQ(cuMemAlloc(&memory, 1), CUDA_ERROR_INVALID_CONTEXT);
  }).join();
  EXPECT_EQ(control.count("misuse"), misuse + 1);
}

TEST_F(Gpu, ARangeSpansChunks) {
  const CUdeviceptr base = two_chunks(false);
  EXPECT_CU(cuMemsetD8(base + chunk - 2, 9, 4));
  EXPECT_EQ(contents(base + chunk - 2, 4), Bytes(4, 9));
  EXPECT_EQ(cuMemsetD8(base + chunk, 9, chunk + 1), CUDA_ERROR_INVALID_VALUE);
  std::size_t size = 0;
  EXPECT_CU(cuMemGetAddressRange(nullptr, &size, base));
  EXPECT_EQ(size, chunk);
  EXPECT_EQ(attribute(CU_POINTER_ATTRIBUTE_RANGE_SIZE, base), 3 * chunk);
  EXPECT_NE(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, base),
            attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, base + chunk));
  const unsigned on = 1;
  EXPECT_EQ(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, base),
            CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_EQ(dma_buf(base, chunk), -1);
  EXPECT_CU(cuMemUnmap(base, 2 * chunk));
  EXPECT_CU(cuMemAddressFree(base, 3 * chunk));
}

TEST_F(Gpu, ADmaBufIsOfWholeMappedPages) {
  const CUdeviceptr small = filled(100, 1);
  EXPECT_EQ(dma_buf(small, page), -1);
  EXPECT_EQ(dma_buf(two_chunks(true), 3 * chunk), -1);
  const int fd = dma_buf(small / page * page, page);
  EXPECT_EQ(control.count("dma_bufs"), 1);
  EXPECT_EQ(close(fd), 0);
  EXPECT_EQ(control.count("dma_bufs"), 0);
}

TEST_F(Gpu, ACallFailsOnRequest) {
  const std::uint64_t calls = control.count("cuMemAlloc");
  control.fail("cuMemAlloc", 1, 2, CUDA_ERROR_OUT_OF_MEMORY);
  CUdeviceptr memory = 0;
  for (const bool succeeds : {true, false, false, true}) {
    EXPECT_EQ(cuMemAlloc(&memory, 1), succeeds ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY);
  }
  EXPECT_EQ(control.count("cuMemAlloc"), calls + 4);
}

}  // namespace
}  // namespace cuda_stand_in::test
