#include "gpudirect/application.hpp"

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <map>

#include "base/units.hpp"

namespace railyard::test {
namespace {

class NeedsGpu final : public testing::Environment {
  void SetUp() override {
    void* const init = cuda_symbol("cuInit");
    if (init == nullptr || reinterpret_cast<decltype(&cuInit)>(init)(0) != CUDA_SUCCESS) {
      std::cout << "skipped: there is no GPU" << std::endl;  // NOLINT(performance-avoid-endl)
      std::_Exit(77);
    }
  }
};

const auto* const needs_gpu = testing::AddGlobalTestEnvironment(new NeedsGpu);

}  // namespace

void* cuda_symbol(const char* name) {
  static void* const library = ::dlopen("libcuda.so.1", RTLD_NOW);
  return library != nullptr ? ::dlsym(library, name) : nullptr;
}

void check_cuda(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error(fmt::format("{} gave {}", call, static_cast<int>(result)));
  }
}

const std::optional<cuda_stand_in::Control>& stand_in() {
  static const auto control = cuda_stand_in::Control::find();
  return control;
}

std::string_view kind_name(Kind kind) {
  return std::array{"host", "pinned", "plain", "vmm", "managed"}.at(static_cast<std::size_t>(kind));
}

void use_gpu(int gpu) {
  static std::map<int, CUcontext> contexts;
  if (!contexts.contains(gpu)) {
    CUdevice device = 0;
    CU(cuDeviceGet, &device, gpu);
    CU(cuDevicePrimaryCtxRetain, &contexts[gpu], device);
  }
  CU(cuCtxSetCurrent, contexts[gpu]);
}

int unused_gpu() {
  static int last = 1;
  stand_in()->set("gpus", std::to_string(++last + 1).c_str());
  return last;
}

Allocation::Allocation(Kind kind, std::size_t size, int gpu) : gpu_(gpu) {
  use_gpu(gpu);
  CUdeviceptr start = 0;
  if (kind == Kind::host) {
    heap_.resize(size);
    bytes_ = heap_;
  } else if (kind == Kind::pinned) {
    void* memory = nullptr;
    CU(cuMemHostAlloc, &memory, size, CU_MEMHOSTALLOC_DEVICEMAP);
    bytes_ = {static_cast<std::byte*>(memory), size};
    free_ = [memory] { CU(cuMemFreeHost, memory); };
  } else if (kind == Kind::vmm) {
    map_chunks(size);
  } else {
    if (kind == Kind::plain) {
      CU(cuMemAlloc, &start, size);
    } else {
      CU(cuMemAllocManaged, &start, size, CU_MEM_ATTACH_GLOBAL);
    }
    bytes_ = {reinterpret_cast<std::byte*>(start), size};
    free_ = [start] { CU(cuMemFree, start); };
  }
}

/// As PyTorch's expandable segments do: several chunks in a larger reservation. The buffer begins
/// just before the end of the first.
void Allocation::map_chunks(std::size_t size) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu_;
  int capable = 0;
  CU(cuDeviceGetAttribute, &capable, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
     gpu_);
  properties.allocFlags.gpuDirectRDMACapable = capable != 0 ? 1 : 0;
  std::size_t chunk = 0;
  CU(cuMemGetAllocationGranularity, &chunk, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  const std::size_t mapped = chunk + round_up(size, chunk);
  CUdeviceptr start = 0;
  CU(cuMemAddressReserve, &start, mapped + chunk, 0, 0, 0);
  const auto map = [=](std::size_t offset) {
    CUmemGenericAllocationHandle handle = 0;
    CU(cuMemCreate, &handle, chunk, &properties, 0);
    CU(cuMemMap, start + offset, chunk, 0, handle, 0);
    CU(cuMemRelease, handle);
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CU(cuMemSetAccess, start + offset, chunk, &access, 1);
  };
  for (std::size_t offset = 0; offset < mapped; offset += chunk) {
    map(offset);
  }
  replace_last_chunk_ = [=] {
    CU(cuMemUnmap, start + mapped - chunk, chunk);
    map(mapped - chunk);
  };
  bytes_ = {reinterpret_cast<std::byte*>(start + chunk - 100), size};
  free_ = [=] {
    CU(cuMemUnmap, start, mapped);
    CU(cuMemAddressFree, start, mapped + chunk);
  };
}

Allocation::~Allocation() {  // NOLINT(bugprone-exception-escape): a test program may end there
  if (free_) {
    use_gpu(gpu_);
    free_();
  }
}

void Allocation::write(const Data& contents, std::size_t offset) const {
  use_gpu(gpu_);
  CU(cuMemcpy, address() + offset, reinterpret_cast<CUdeviceptr>(contents.data()), contents.size());
  CU(cuCtxSynchronize);
}

Data Allocation::read() const {
  use_gpu(gpu_);
  Data contents(bytes_.size());
  CU(cuMemcpy, reinterpret_cast<CUdeviceptr>(contents.data()), address(), contents.size());
  return contents;
}

HeldStream::HeldStream(int gpu, std::optional<CUstream> default_stream)
    : gpu_(gpu),
      word_(Kind::pinned, Data(4), gpu),
      is_own_(!default_stream),
      stream_(default_stream.value_or(nullptr)) {
  CUdeviceptr word = 0;
  CU(cuMemHostGetDevicePointer, &word, word_.bytes().data(), 0);
  if (is_own_) {
    CU(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  }
  CU(cuStreamWaitValue32, stream_, word, 1, CU_STREAM_WAIT_VALUE_GEQ);
}

HeldStream::~HeldStream() {  // NOLINT(bugprone-exception-escape): a test program may end there
  open();
  use_gpu(gpu_);
  CU(cuStreamSynchronize, stream_);
  if (is_own_) {
    CU(cuStreamDestroy, stream_);
  }
}

void HeldStream::open() const {
  std::atomic_ref(*reinterpret_cast<std::uint32_t*>(word_.bytes().data())).store(1);
}

Warnings::Warnings() {
  set_log_level(LogLevel::warning);
  set_log_sink([this](LogLevel /*level*/, std::string_view line) {
    const std::lock_guard lock(mutex_);
    lines_ += line;
  });
}

Warnings::~Warnings() { set_log_sink({}); }

bool Warnings::have(std::string_view text) const {
  const std::lock_guard lock(mutex_);
  return lines_.find(text) != std::string::npos;
}

void GpuPair::SetUp() {
  if (const auto& control = stand_in()) {
    for (const char* const name : {"dma_buf", "peermem"}) {
      control->set(name, "1");
    }
  }
}

void GpuPair::TearDown() {
  if (const auto& control = stand_in()) {
    control->hold(false);
    control->set("c2c", "0");
    control->heal();
  }
  for (const std::optional<End>* const end : {&client, &server}) {
    if (end->has_value()) {
      EXPECT_EQ((*end)->counters().protocol_errors, 0);
    }
  }
  Pair::TearDown();
  session = {};
  client.reset();
  server.reset();
  if (const auto& control = stand_in()) {
    for (const char* const name : {"misuse", "frees_under_copy", "dma_bufs"}) {
      EXPECT_EQ(control->count(name), 0) << name;
    }
    // The slow path's last word to a session may keep the node's memory for a moment.
    EXPECT_NO_THROW(poll_until(
        {}, [&] { return control->count("nic_mappings") + control->count("ipc_mappings") == 0; }));
  }
}

bool GpuPair::has_gpudirect() { return std::getenv("RAILYARD_TEST_GPUDIRECT") != nullptr; }

}  // namespace railyard::test
