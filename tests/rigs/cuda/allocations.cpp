// The calls that allocate, free and describe memory.
#include <cstring>
#include <variant>

#include "driver.hpp"

namespace cuda_stand_in {
namespace {

/// The driver packs small allocations together, so they need not begin a page.
constexpr std::size_t small_size = 1 << 20;
constexpr std::size_t small_skew = 512;
constexpr std::size_t largest_size = std::size_t{16} << 30;

CUdeviceptr allocate(Driver& driver, Kind kind, std::size_t size) {
  Context& context = driver.current();
  context.check();
  require(size > 0);
  require(size <= largest_size, CUDA_ERROR_OUT_OF_MEMORY);
  driver.scheduler.wait_for_kernels(context);
  Allocation allocation{kind, size, context.device, &context};
  if (kind == Kind::plain) {
    allocation.skew = size < small_size ? small_skew : 0;
    allocation.block =
        std::make_shared<Block>(context.device, round_up(allocation.skew + size, page_size()));
    allocation.rdma_capable = true;
  }
  return driver.memory.add(std::move(allocation));
}

void free_allocation(Driver& driver, CUdeviceptr base, Kind kind, Kind other_kind) {
  driver.current();
  const auto find = [&]() -> Allocation& {
    Allocation* const found = driver.memory.find(base);
    driver.insist(
        found && found->base == base && (found->kind == kind || found->kind == other_kind),
        CUDA_ERROR_INVALID_VALUE, "no such allocation");
    return *found;
  };
  driver.scheduler.settle();
  driver.counters["frees_under_copy"] += driver.memory.under_copy(find()) ? 1 : 0;
  driver.scheduler.wait_for_kernels(*find().context);
  driver.scheduler.wait(*find().context);
  Allocation& allocation = find();  // the wait lets other threads in
  if (driver.memory.under_copy(allocation)) {
    driver.note_misuse("another context is still copying it");
  }
  if (allocation.block && allocation.block->header().importers > 0) {
    ++driver.counters["frees_while_imported"];
  }
  driver.memory.remove(allocation);
}

/// Each at its own width.
using Value = std::variant<std::uint32_t, std::uint64_t>;

Value describe(const Driver& driver, CUdeviceptr address, CUpointer_attribute attribute) {
  const auto flag = [](bool set) { return set ? 1U : 0U; };
  const Allocation* const found = driver.memory.find(address);
  const Allocation none{Kind::pinned, 0, 0};
  const Allocation& allocation = found ? *found : none;
  const AddressSpace::Span reservation = driver.memory.reservation_at(address);
  const unsigned type = allocation.kind == Kind::pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return reinterpret_cast<std::uintptr_t>(allocation.context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return found ? type : 0U;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return static_cast<std::uint32_t>(allocation.device);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return allocation.id;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return std::uint64_t{reservation.size > 0 ? reservation.base : allocation.base};
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return reservation.size > 0 ? reservation.size : allocation.size;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
      return std::uint64_t{allocation.base};
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
      return allocation.size;
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return flag(found != nullptr);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return flag(allocation.sync_memops);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return flag(allocation.kind == Kind::managed);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return flag(allocation.kind == Kind::plain && driver.settings.ipc);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      return flag(allocation.rdma_capable);
    default:
      die("pointer attribute " + std::to_string(attribute) + " is not modelled");
  }
}

}  // namespace

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* base, std::size_t size) {
  return call(__func__, [&](Driver& driver) { *base = allocate(driver, Kind::plain, size); });
}

CUresult cuMemAllocManaged(CUdeviceptr* base, std::size_t size, unsigned flags) {
  return call(__func__, [&](Driver& driver) {
    require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    *base = allocate(driver, Kind::managed, size);
  });
}

CUresult cuMemHostAlloc(void** base, std::size_t size, unsigned /*flags*/) {
  return call(__func__, [&](Driver& driver) {
    *base = reinterpret_cast<void*>(allocate(driver, Kind::pinned, size));
  });
}

CUresult cuMemFree(CUdeviceptr base) {
  return call(__func__, [&](Driver& driver) {
    if (base != 0) {
      free_allocation(driver, base, Kind::plain, Kind::managed);
    }
  });
}

CUresult cuMemFreeHost(void* base) {
  return call(__func__, [&](Driver& driver) {
    if (base) {
      free_allocation(driver, reinterpret_cast<CUdeviceptr>(base), Kind::pinned, Kind::pinned);
    }
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned flags) {
  return call(__func__, [&](Driver& driver) {
    driver.current();
    const Allocation* const found = driver.memory.find(reinterpret_cast<CUdeviceptr>(host));
    require(found && found->kind == Kind::pinned && flags == 0);
    *address = reinterpret_cast<CUdeviceptr>(host);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
  return call(__func__, [&](Driver& driver) {
    driver.current();
    const Allocation* const found = driver.memory.find(address);
    require(found != nullptr, CUDA_ERROR_NOT_FOUND);
    if (base) {
      *base = found->base;
    }
    if (size) {
      *size = found->size;
    }
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  return call(__func__, [&](Driver& driver) {
    require(count > 0 && attributes && values);
    for (unsigned i = 0; i < count; ++i) {
      std::visit([&](auto value) { std::memcpy(values[i], &value, sizeof value); },
                 describe(driver, address, attributes[i]));
    }
  });
}

CUresult cuPointerSetAttribute(const void* value, CUpointer_attribute attribute,
                               CUdeviceptr address) {
  return call(__func__, [&](Driver& driver) {
    Allocation* const found = driver.memory.find(address);
    require(found && value && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    require(found->kind != Kind::chunk, CUDA_ERROR_NOT_SUPPORTED);
    unsigned flag = 0;
    std::memcpy(&flag, value, sizeof flag);
    found->sync_memops = flag != 0;
    driver.scheduler.settle();
  });
}

}  // extern "C"
}  // namespace cuda_stand_in
