// The calls of virtual memory management. None needs a context.
#include <bit>

#include "driver.hpp"

namespace cuda_stand_in {
namespace {

int device_in(Driver& driver, const CUmemLocation& location) {
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  return driver.context_of(location.id).device;
}

bool any_mapped(const Driver& driver, CUdeviceptr base, std::size_t size) {
  const auto& all = driver.memory.allocations();
  return driver.memory.find(base) != nullptr ||
         all.lower_bound(base) != all.lower_bound(base + size);
}

/// Refuses a range that is not made of whole chunks.
std::vector<Allocation*> chunks_in(const Driver& driver, CUdeviceptr base, std::size_t size) {
  std::vector<Allocation*> chunks;
  for (const Piece& piece : driver.memory.pieces(base, size)) {
    require(piece.allocation->kind == Kind::chunk && piece.size == piece.allocation->size);
    chunks.push_back(piece.allocation.get());
  }
  require(!chunks.empty());
  return chunks;
}

}  // namespace

extern "C" {

CUresult cuMemGetAllocationGranularity(std::size_t* size, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return call(__func__, [&](Driver& driver) {
    device_in(driver, properties->location);
    *size = granularity;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* base, std::size_t size, std::size_t alignment,
                             CUdeviceptr /*hint*/, unsigned long long flags) {
  return call(__func__, [&](Driver& driver) {
    require(size > 0 && size % granularity == 0 && std::popcount(alignment) <= 1 && flags == 0);
    *base = driver.memory.reserve(size, std::max(alignment, granularity));
  });
}

CUresult cuMemAddressFree(CUdeviceptr base, std::size_t size) {
  return call(__func__, [&](Driver& driver) {
    const AddressSpace::Span reservation = driver.memory.reservation_at(base);
    require(size > 0 && reservation.base == base && reservation.size == size);
    require(!any_mapped(driver, base, size));
    driver.memory.unreserve(base);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return call(__func__, [&](Driver& driver) {
    require(size > 0 && size % granularity == 0 && flags == 0);
    require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    auto block = std::make_shared<Block>(device_in(driver, properties->location), size);
    *handle = driver.new_handle();
    driver.chunks[*handle] = {std::move(block), properties->allocFlags.gpuDirectRDMACapable != 0};
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call(__func__, [&](Driver& driver) { require(driver.chunks.erase(handle) == 1); });
}

CUresult cuMemMap(CUdeviceptr base, std::size_t size, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return call(__func__, [&](Driver& driver) {
    require(driver.chunks.contains(handle) && base % granularity == 0 && flags == 0);
    const Chunk& chunk = driver.chunks.at(handle);
    require(offset == 0 && size == chunk.block->name().size, CUDA_ERROR_NOT_SUPPORTED);
    const AddressSpace::Span reservation = driver.memory.reservation_at(base);
    require(base + size <= reservation.base + reservation.size && !any_mapped(driver, base, size));
    driver.memory.add({.kind = Kind::chunk,
                       .size = size,
                       .device = chunk.block->name().device,
                       .block = chunk.block,
                       .rdma_capable = chunk.rdma_capable,
                       .base = base});
  });
}

CUresult cuMemUnmap(CUdeviceptr base, std::size_t size) {
  return call(__func__, [&](Driver& driver) {
    driver.scheduler.settle();
    for (Allocation* chunk : chunks_in(driver, base, size)) {
      if (driver.memory.under_copy(*chunk)) {
        driver.note_misuse("a copy of it is under way");
      }
      driver.memory.remove(*chunk);
    }
  });
}

CUresult cuMemSetAccess(CUdeviceptr base, std::size_t size, const CUmemAccessDesc* rights,
                        std::size_t count) {
  return call(__func__, [&](Driver& driver) {
    for (Allocation* chunk : chunks_in(driver, base, size)) {
      for (const CUmemAccessDesc& right : std::span(rights, count)) {
        const auto device = static_cast<std::size_t>(device_in(driver, right.location));
        chunk->readers[device] = right.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
        chunk->writers[device] = right.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
      }
    }
  });
}

}  // extern "C"
}  // namespace cuda_stand_in
