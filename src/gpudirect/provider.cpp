#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/units.hpp"
#include "gpudirect/driver.hpp"

namespace railyard::cuda {
namespace {

/// What a `DeviceHandle` holds for CUDA.
struct SharedRange {
  std::array<char, 8> provider{"cuda"};
  std::uint64_t offset = 0;
  CUipcMemHandle allocation{};
};
static_assert(sizeof(SharedRange) <= sizeof(DeviceHandle));

/// A pointer's attributes. Each has a zeroed 64-bit word, since the driver writes some narrower
/// than others.
struct Attributes {
  std::uint64_t type;
  std::uint64_t managed;
  std::uint64_t device;
  std::uint64_t id;
  std::uint64_t start;
  std::uint64_t size;
  std::uint64_t plain;  ///< from `cuMemAlloc`: backed throughout, and for as long as `id` lives
  std::uint64_t rdma_capable;
  std::uint64_t mapping_start;
  std::uint64_t mapping_size;
};

/// Unlike `cuPointerGetAttribute`, the plural call succeeds on host memory, and leaves the zeros.
CUresult read_attributes(const std::byte* address, Attributes& found) {
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                   CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                   CU_POINTER_ATTRIBUTE_BUFFER_ID,
                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                   CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                   CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE,
                   CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                   CU_POINTER_ATTRIBUTE_MAPPING_SIZE};
  std::array<void*, names.size()> places{
      &found.type,          &found.managed,     &found.device, &found.id,
      &found.start,         &found.size,        &found.plain,  &found.rdma_capable,
      &found.mapping_start, &found.mapping_size};
  found = {};
  return driver().cuPointerGetAttributes(names.size(), names.data(), places.data(),
                                         address_of(address));
}

/// What the id vouches for. A mapping may be part of a reservation, or hold a pool's allocations.
MutableBytes chunk_of(const Attributes& found) {
  const std::uint64_t start = std::max(found.start, found.mapping_start);
  const std::uint64_t end =
      std::min(found.start + found.size, found.mapping_start + found.mapping_size);
  return start < end ? MutableBytes(pointer_to(start), end - start) : MutableBytes();
}

/// One GPU, by its primary context: the one that the CUDA runtime uses.
struct Gpu : Immovable {
  ~Gpu() {
    if (context != nullptr) {
      driver().cuDevicePrimaryCtxRelease(handle);
    }
  }

  /// Returns 0 if the driver does not know the attribute.
  [[nodiscard]] int attribute(CUdevice_attribute name) const {
    int value = 0;
    return driver().cuDeviceGetAttribute(&value, name, handle) == CUDA_SUCCESS ? value : 0;
  }

  Status open(unsigned ordinal) {
    int count = 0;
    if (const CUresult started = driver().cuInit(0); started != CUDA_ERROR_NO_DEVICE) {
      const CUresult counted =
          started == CUDA_SUCCESS ? driver().cuDeviceGetCount(&count) : started;
      if (counted != CUDA_SUCCESS) {
        return check(counted, "start CUDA", Errc::no_device);
      }
    }
    if (ordinal >= static_cast<unsigned>(count)) {
      return fail(Errc::no_device,
                  "there is no GPU cuda:{}, since CUDA sees {}; check `nvidia-smi -L` and "
                  "CUDA_VISIBLE_DEVICES",
                  ordinal, count);
    }
    CUcontext retained = nullptr;
    CUresult result = driver().cuDeviceGet(&handle, static_cast<int>(ordinal));
    if (result == CUDA_SUCCESS) {
      result = driver().cuDevicePrimaryCtxRetain(&retained, handle);
    }
    if (result != CUDA_SUCCESS) {
      return check(result, fmt::format("open cuda:{}", ordinal), Errc::no_device);
    }
    context = retained;
    dma_buf = attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0;
    needs_flush = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
                  CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    // A GPU shares the host's page tables over a coherent link such as C2C. CUDA calls its writes
    // ordered, and then its flush does nothing, yet a NIC's completions take another way than
    // those.
    needs_nic_flush =
        attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) != 0;
    const bool can_flush = (attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
                            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0;
    nic_can_map = (dma_buf || attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0) &&
                  (can_flush || !needs_flush);
    return {};
  }

  CUdevice handle = 0;
  CUcontext context = nullptr;
  bool dma_buf = false;
  bool needs_flush = false;
  bool needs_nic_flush = false;
  bool nic_can_map = false;
};

/// `free` runs in the GPU's context. Nobody is left to take its error, so that is logged.
template <class Free>
DeviceLease lease_of(const Gpu& gpu, std::byte* memory, const char* action, Free free) {
  return {memory, [context = gpu.context, action, free](std::byte*) {
            // When the process exits, the driver may have gone first, with all its memory.
            if (const CUresult result = free(ScopedContext(context));
                result != CUDA_SUCCESS && result != CUDA_ERROR_DEINITIALIZED) {
              log(LogLevel::warning, "{}", check(result, action).error().detail());
            }
          }};
}

class Provider final : public DeviceProvider {
 public:
  [[nodiscard]] std::string name() const override { return std::string(provider_name); }
  [[nodiscard]] Capabilities capabilities() const override {
    return {.recognises = true,
            .locates = true,
            .copies = true,
            .shares = true,
            .flushes = true,
            .dma_buf = true,
            .peer_memory = true};
  }

  Result<std::optional<DeviceAllocation>> recognise(const std::byte* address) override {
    Attributes found;
    const CUresult result = read_attributes(address, found);
    // Before `cuInit`, after the driver's end, and with a mere stub of it, there is no GPU memory.
    if (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_DEINITIALIZED ||
        result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY ||
        (result == CUDA_SUCCESS && found.type != CU_MEMORYTYPE_DEVICE && found.managed == 0)) {
      return std::nullopt;
    }
    if (result != CUDA_SUCCESS) {
      return check(result, "ask CUDA where a buffer lies").error();
    }
    const auto device = static_cast<unsigned>(std::max(static_cast<int>(found.device), 0));
    const auto gpu = open(device);
    if (!gpu) {
      return gpu.error();
    }
    // A NIC would map managed memory's host pages. And a VMM range is a whole reservation, whose id
    // vouches for one chunk.
    const bool whole = found.plain != 0 || found.managed != 0;
    return DeviceAllocation{
        .device = device,
        .extent = whole ? MutableBytes(pointer_to(found.start), found.size) : MutableBytes(),
        .id = found.id,
        .nic_can_map = (*gpu)->nic_can_map && found.managed == 0 && found.rdma_capable != 0,
        .needs_nic_flush = (*gpu)->needs_nic_flush,
        .chunk = whole ? MutableBytes() : chunk_of(found)};
  }

  Result<std::string> pci_address(unsigned device) override {
    const auto gpu = open(device);
    std::array<char, 32> text{};
    const Status named =
        gpu ? check(driver().cuDeviceGetPCIBusId(text.data(), text.size() - 1, (*gpu)->handle),
                    "find a GPU's PCI address")
            : gpu.error();
    return named ? Result<std::string>(text.data()) : named.error();
  }

  Result<std::unique_ptr<DeviceQueue>> open_queue(unsigned device) override {
    return cuda::open_queue(opened(device).context);
  }

  Result<DeviceLease> allocate_pinned(unsigned device, std::size_t size) override {
    const Gpu& gpu = opened(device);
    void* memory = nullptr;
    const CUresult result =
        ScopedContext(gpu.context)
            .call(&Driver::cuMemHostAlloc, &memory, size, unsigned{CU_MEMHOSTALLOC_PORTABLE});
    if (result != CUDA_SUCCESS) {
      return check(result, "pin host memory", Errc::no_memory).error();
    }
    return lease_of(gpu, static_cast<std::byte*>(memory), "free pinned memory",
                    [memory](const ScopedContext& context) {
                      return context.call(&Driver::cuMemFreeHost, memory);
                    });
  }

  Result<DeviceLease> allocate(unsigned device, std::size_t size) override {
    const Gpu& gpu = opened(device);
    CUdeviceptr memory = 0;
    if (const CUresult result = ScopedContext(gpu.context).call(&Driver::cuMemAlloc, &memory, size);
        result != CUDA_SUCCESS) {
      const auto action = fmt::format("allocate {} on cuda:{}", format_size(size), device);
      return check(result, action, Errc::no_memory).error();
    }
    return lease_of(gpu, pointer_to(memory), "free GPU memory",
                    [memory](const ScopedContext& context) {
                      return context.call(&Driver::cuMemFree, memory);
                    });
  }

  /// Sets `SYNC_MEMOPS`, without which the application's "synchronous" copy could return before a
  /// NIC can see its bytes.
  Status prepare(unsigned device, MutableBytes range) override {
    const ScopedContext context(opened(device).context);
    const unsigned on = 1;
    CUresult result = context.call(&Driver::cuPointerSetAttribute, &on,
                                   CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address_of(range.data()));
    // VMM memory has it only as a flag of the context, and that call overwrites the others.
    if (unsigned flags = 0; result == CUDA_ERROR_NOT_SUPPORTED) {
      result = context.call(&Driver::cuCtxGetFlags, &flags);
      if (result == CUDA_SUCCESS && (flags & CU_CTX_SYNC_MEMOPS) == 0) {
        result = context.call(&Driver::cuCtxSetFlags, flags | CU_CTX_SYNC_MEMOPS);
      }
    }
    return check(result, "make copies of GPU memory synchronous");
  }

  Result<DmaBuf> export_dma_buf(unsigned device, MutableBytes range) override {
    const Gpu& gpu = opened(device);
    if (!gpu.dma_buf) {
      return fail(Errc::mapping_failed, "the driver of cuda:{} has no dma-buf", device);
    }
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    DmaBuf exported{.offset = address_of(range.data()) % page};
    // It asks for no flags, since a handle for PCIe mappings would register, and then fail in
    // transfers.
    const Status status = check(ScopedContext(gpu.context)
                                    .call(&Driver::cuMemGetHandleForAddressRange, &exported.fd,
                                          address_of(range.data()) - exported.offset,
                                          round_up(exported.offset + range.size(), page),
                                          CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0ULL),
                                "export a dma-buf");
    return status ? Result<DmaBuf>(exported) : status.error();
  }

  bool needs_flush(unsigned device) override { return opened(device).needs_flush; }

  Status flush(unsigned device) override {
    return check(ScopedContext(opened(device).context)
                     .call(&Driver::cuFlushGPUDirectRDMAWrites,
                           CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                           CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
                 "flush a NIC's writes to the GPU");
  }

  Result<DeviceHandle> share(unsigned device, MutableBytes range) override {
    Attributes found;
    if (const CUresult asked = read_attributes(range.data(), found); asked != CUDA_SUCCESS) {
      return check(asked, "ask CUDA where a buffer lies").error();
    }
    if (found.plain == 0) {
      return fail(Errc::mapping_failed, "CUDA IPC shares only memory from cudaMalloc");
    }
    SharedRange shared{.offset = address_of(range.data()) - found.start};
    const CUresult result =
        ScopedContext(opened(device).context)
            .call(&Driver::cuIpcGetMemHandle, &shared.allocation, CUdeviceptr{found.start});
    if (result != CUDA_SUCCESS) {
      return check(result, "share GPU memory").error();
    }
    DeviceHandle handle{};
    std::memcpy(handle.data(), &shared, sizeof shared);
    return handle;
  }

  Result<DeviceLease> open_shared(unsigned device, const DeviceHandle& handle,
                                  std::size_t size) override {
    SharedRange shared;
    std::memcpy(static_cast<void*>(&shared), handle.data(), sizeof shared);
    if (shared.provider != SharedRange().provider) {
      return fail(Errc::mapping_failed, "the peer's memory is not CUDA's");
    }
    const Gpu& gpu = opened(device);
    const ScopedContext context(gpu.context);
    CUdeviceptr start = 0;
    const CUresult result = context.call(&Driver::cuIpcOpenMemHandle, &start, shared.allocation,
                                         unsigned{CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS});
    if (result != CUDA_SUCCESS) {
      return check(result, "open the peer's GPU memory").error();
    }
    DeviceLease lease = lease_of(
        gpu, pointer_to(start + shared.offset), "close the peer's GPU memory",
        [start](const ScopedContext& in) { return in.call(&Driver::cuIpcCloseMemHandle, start); });
    CUdeviceptr base = 0;
    std::size_t length = 0;
    if (const CUresult asked = context.call(&Driver::cuMemGetAddressRange, &base, &length, start);
        asked != CUDA_SUCCESS) {
      return check(asked, "find the size of the peer's GPU memory").error();
    }
    if (shared.offset > length || size > length - shared.offset) {
      return fail(Errc::mapping_failed, "the peer's range lies outside its GPU allocation");
    }
    return lease;
  }

 private:
  Result<const Gpu*> open(unsigned ordinal) {
    const std::lock_guard lock(mutex_);
    Gpu& gpu = gpus_[ordinal];
    if (const Status status = gpu.context != nullptr ? Status() : gpu.open(ordinal); !status) {
      gpus_.erase(ordinal);
      return status.error();
    }
    return &gpu;
  }
  /// The library asks for a device's PCI address before anything else.
  const Gpu& opened(unsigned ordinal) { return **open(ordinal); }

  std::mutex mutex_;
  std::map<unsigned, Gpu> gpus_;
};

}  // namespace

Result<std::unique_ptr<DeviceProvider>> make_provider(Load load) {
  if (const Status loaded = load_driver(load); !loaded) {
    return loaded.error();
  }
  return std::make_unique<Provider>();
}

}  // namespace railyard::cuda
