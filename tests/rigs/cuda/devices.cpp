// The calls on devices and contexts.
#include <algorithm>

#include "driver.hpp"

namespace cuda_stand_in {
namespace {

Context* context_named(Driver& driver, CUcontext handle) {
  auto* const context = reinterpret_cast<Context*>(handle);
  const bool known =
      std::ranges::any_of(driver.contexts, [&](const Context& each) { return &each == context; });
  driver.insist(known, CUDA_ERROR_INVALID_CONTEXT, "no such context");
  return context;
}

/// The last release takes along whatever was made in the context.
void reset(Driver& driver, Context& context) {
  driver.scheduler.wait(context);
  for (const auto& [base, allocation] : AddressSpace::Allocations(driver.memory.allocations())) {
    if (allocation->context == &context) {
      driver.memory.remove(*allocation);
    }
  }
  std::erase_if(driver.streams, [&](const auto& each) { return each.second->context == &context; });
  std::erase_if(driver.events, [&](const auto& each) { return each.second.context == &context; });
  context.fault = CUDA_SUCCESS;
  context.flags = 0;
}

int attribute_of(const Settings& settings, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
      return settings.dma_buf ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
      return CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
      return settings.c2c ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      if (settings.c2c) {
        return CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES;
      }
      return settings.ordered ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
                              : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE;
    default:
      die("device attribute " + std::to_string(attribute) + " is not modelled");
  }
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned flags) {
  return call(__func__, [&](Driver& driver) {
    require(flags == 0);
    require(driver.settings.gpus > 0, CUDA_ERROR_NO_DEVICE);
    driver.initialised = true;
  });
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAMED(code) {code, #code}
  static constexpr auto names = std::to_array<std::pair<CUresult, const char*>>(
      {NAMED(CUDA_SUCCESS), NAMED(CUDA_ERROR_INVALID_VALUE), NAMED(CUDA_ERROR_OUT_OF_MEMORY),
       NAMED(CUDA_ERROR_NOT_INITIALIZED), NAMED(CUDA_ERROR_DEINITIALIZED),
       NAMED(CUDA_ERROR_NO_DEVICE), NAMED(CUDA_ERROR_INVALID_DEVICE),
       NAMED(CUDA_ERROR_INVALID_CONTEXT), NAMED(CUDA_ERROR_MAP_FAILED),
       NAMED(CUDA_ERROR_ECC_UNCORRECTABLE), NAMED(CUDA_ERROR_OPERATING_SYSTEM),
       NAMED(CUDA_ERROR_INVALID_HANDLE), NAMED(CUDA_ERROR_NOT_FOUND), NAMED(CUDA_ERROR_NOT_READY),
       NAMED(CUDA_ERROR_ILLEGAL_ADDRESS), NAMED(CUDA_ERROR_CONTEXT_IS_DESTROYED),
       NAMED(CUDA_ERROR_LAUNCH_FAILED), NAMED(CUDA_ERROR_NOT_SUPPORTED),
       NAMED(CUDA_ERROR_UNKNOWN)});
#undef NAMED
  const auto* found = std::ranges::find(names, error, &std::pair<CUresult, const char*>::first);
  *name = found == names.end() ? nullptr : found->second;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) {
  return call(__func__, [&](Driver& driver) { *count = driver.settings.gpus; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call(__func__, [&](Driver& driver) { *device = driver.context_of(ordinal).device; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call(__func__, [&](Driver& driver) {
    driver.context_of(device);
    *value = attribute_of(driver.settings, attribute);
  });
}

CUresult cuDeviceGetPCIBusId(char* text, int room, CUdevice device) {
  return call(__func__, [&](Driver& driver) {
    require(text && room > 0);
    const std::string address = driver.settings.pci_address(driver.context_of(device).device);
    std::snprintf(text, static_cast<std::size_t>(room), "%s", address.c_str());
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return call(__func__, [&](Driver& driver) {
    Context& context = driver.context_of(device);
    ++context.retains;
    *handle = reinterpret_cast<CUcontext>(&context);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call(__func__, [&](Driver& driver) {
    Context& context = driver.context_of(device);
    driver.insist(context.retains > 0, CUDA_ERROR_INVALID_CONTEXT, "it was not retained");
    if (--context.retains == 0) {
      reset(driver, context);
    }
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call(__func__, [&](Driver& driver) {
    *flags = driver.context_of(device).flags;
    *active = driver.context_of(device).retains > 0 ? 1 : 0;
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return call(__func__, [&](Driver& driver) {
    Driver::context_stack().push_back(context_named(driver, handle));
  });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return call(__func__, [&](Driver& driver) {
    auto& stack = Driver::context_stack();
    driver.insist(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "the thread has no context");
    if (handle) {
      *handle = reinterpret_cast<CUcontext>(stack.back());
    }
    stack.pop_back();
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return call(__func__, [&](Driver& driver) {
    Context* const context = handle ? context_named(driver, handle) : nullptr;
    auto& stack = Driver::context_stack();
    if (!stack.empty()) {
      stack.pop_back();
    }
    if (context) {
      stack.push_back(context);
    }
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return call(__func__, [&](Driver& /*driver*/) {
    const auto& stack = Driver::context_stack();
    *handle = stack.empty() ? nullptr : reinterpret_cast<CUcontext>(stack.back());
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call(__func__, [&](Driver& driver) { *device = driver.current().device; });
}

CUresult cuCtxGetFlags(unsigned* flags) {
  return call(__func__, [&](Driver& driver) { *flags = driver.current().flags; });
}

CUresult cuCtxSetFlags(unsigned flags) {
  return call(__func__, [&](Driver& driver) {
    require((flags & ~unsigned{CU_CTX_FLAGS_MASK}) == 0);
    driver.current().flags = flags;
  });
}

CUresult cuCtxSynchronize() {
  return call(__func__, [&](Driver& driver) {
    driver.scheduler.wait(driver.current());
    driver.current().check();
  });
}

}  // extern "C"
}  // namespace cuda_stand_in
