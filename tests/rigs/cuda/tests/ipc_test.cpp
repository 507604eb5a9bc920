#include <filesystem>
#include <span>
#include <sstream>

#include "tests/gpu.hpp"

namespace cuda_stand_in::test {
namespace {

constexpr unsigned lazily = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;

/// Runs the importer's half in a new process, which finds the handles in the environment.
int run_importer(const std::array<CUipcMemHandle, 2>& handles) {
  std::string text;
  for (const std::byte byte : std::as_bytes(std::span(handles))) {
    text += std::to_string(std::to_integer<int>(byte)) + ' ';
  }
  const std::string command = "IPC_HANDLES='" + text + "' '" +
                              std::filesystem::read_symlink("/proc/self/exe").string() +
                              "' --gtest_also_run_disabled_tests --gtest_filter='*Importer'";
  return std::system(command.c_str());
}

TEST_F(Gpu, DISABLED_Importer) {
  std::array<CUipcMemHandle, 2> handles{};
  std::istringstream text(std::getenv("IPC_HANDLES"));
  for (std::byte& byte : std::as_writable_bytes(std::span(handles))) {
    int value = 0;
    text >> value;
    byte = static_cast<std::byte>(value);
  }
  CUdeviceptr memory = 0;
  CUdeviceptr again = 0;
  EXPECT_EQ(cuIpcOpenMemHandle(&memory, handles[1], lazily), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_CU(cuIpcOpenMemHandle(&memory, handles[0], lazily));
  EXPECT_CU(cuIpcOpenMemHandle(&again, handles[0], lazily));
  EXPECT_EQ(again, memory);
  EXPECT_CU(cuIpcCloseMemHandle(memory));
  EXPECT_CU(cuMemsetD8(memory, 2, 2));
  EXPECT_EQ(contents(memory, 4), (Bytes{2, 2, 1, 1}));

  EXPECT_CU(cuMemsetD8Async(memory, 3, 4, stream));
  EXPECT_CU(cuIpcCloseMemHandle(memory));
  EXPECT_EQ(control.count("misuse"), 1);
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_EQ(control.count("ipc_mappings"), 0);
}

TEST_F(Gpu, AnotherProcessOpensALiveAllocation) {
  const CUdeviceptr live = filled(4, 1);
  const CUdeviceptr freed = filled(4, 1);
  std::array<CUipcMemHandle, 2> handles{};
  EXPECT_EQ(cuIpcGetMemHandle(handles.data(), live + 1), CUDA_ERROR_INVALID_VALUE);
  EXPECT_CU(cuIpcGetMemHandle(handles.data(), live));
  EXPECT_CU(cuIpcGetMemHandle(&handles[1], freed));
  const int keeps_it_alive = dma_buf(freed / page * page, page);
  EXPECT_CU(cuMemFree(freed));
  CUdeviceptr own = 0;
  EXPECT_EQ(cuIpcOpenMemHandle(&own, handles[0], lazily), CUDA_ERROR_INVALID_CONTEXT);
  EXPECT_EQ(run_importer(handles), 0);
  EXPECT_EQ(contents(live, 4), (Bytes{2, 2, 1, 1}));
  EXPECT_EQ(close(keeps_it_alive), 0);
}

}  // namespace
}  // namespace cuda_stand_in::test
