#include "memory.hpp"

#include <sys/mman.h>

#include <cstring>

namespace cuda_stand_in {
namespace {

constexpr std::size_t arena_size = std::size_t{64} << 30;

CUdeviceptr map_anonymous(std::size_t size, int protection) {
  void* const memory = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return reinterpret_cast<CUdeviceptr>(memory);
}

}  // namespace

AddressSpace::AddressSpace() : arena_(map_anonymous(arena_size, PROT_NONE)) {}

bool AddressSpace::is_device(CUdeviceptr address) const { return address - arena_ < arena_size; }

Allocation* AddressSpace::find(CUdeviceptr address) const {
  const auto found = pieces(address, 1);
  return found.empty() ? nullptr : found.front().allocation.get();
}

std::vector<Piece> AddressSpace::pieces(CUdeviceptr address, std::size_t size,
                                        bool whole_pages) const {
  std::vector<Piece> found;
  const Span reservation = reservation_at(address);
  while (size > 0) {
    // No two allocations share a page.
    const auto after = allocations_.upper_bound(address | (page_size() - 1));
    if (after == allocations_.begin()) {
      return {};
    }
    const auto& allocation = std::prev(after)->second;
    const bool whole = whole_pages && allocation->kind == Kind::plain;
    const CUdeviceptr begin = allocation->base - (whole ? allocation->skew : 0);
    const std::size_t extent = whole ? allocation->block->name().size : allocation->size;
    if (address - begin >= extent ||
        (!found.empty() && address - reservation.base >= reservation.size)) {
      return {};
    }
    const std::size_t part = std::min<std::size_t>(size, begin + extent - address);
    found.push_back({allocation, address + allocation->skew - allocation->base, part});
    address += part;
    size -= part;
  }
  return found;
}

bool AddressSpace::under_copy(const Allocation& allocation) const {
  return allocations_.at(allocation.base).use_count() > 1;
}

CUdeviceptr AddressSpace::add(Allocation allocation) {
  if (!allocation.block) {
    allocation.base = map_anonymous(allocation.size, PROT_READ | PROT_WRITE);
    std::memset(reinterpret_cast<void*>(allocation.base), 0xa5, allocation.size);
  } else if (allocation.kind != Kind::chunk) {
    const std::size_t alignment = allocation.skew == 0 ? granularity : page_size();
    allocation.base = take(allocation.block->name().size, alignment) + allocation.skew;
  }
  allocation.id = ++last_id_;
  const CUdeviceptr base = allocation.base;
  allocations_[base] = std::make_shared<Allocation>(std::move(allocation));
  return base;
}

void AddressSpace::remove(Allocation& allocation) {
  const CUdeviceptr base = allocation.base;
  allocation.gone = true;
  if (!allocation.block) {
    munmap(reinterpret_cast<void*>(base), allocation.size);
  } else if (allocation.kind != Kind::chunk) {
    taken_.erase(base - allocation.skew);
    if (allocation.kind == Kind::plain) {
      allocation.block->header().freed = true;
    } else {
      --allocation.block->header().importers;
    }
  }
  allocations_.erase(base);
}

CUdeviceptr AddressSpace::reserve(std::size_t size, std::size_t alignment) {
  const CUdeviceptr base = take(size, alignment);
  reservations_[base] = size;
  return base;
}

void AddressSpace::unreserve(CUdeviceptr base) {
  reservations_.erase(base);
  taken_.erase(base);
}

AddressSpace::Span AddressSpace::reservation_at(CUdeviceptr address) const {
  const auto after = reservations_.upper_bound(address);
  if (after == reservations_.begin()) {
    return {};
  }
  const auto [base, size] = *std::prev(after);
  return address - base < size ? Span{base, size} : Span{};
}

CUdeviceptr AddressSpace::take(std::size_t size, std::size_t alignment) {
  require(size <= arena_size, CUDA_ERROR_OUT_OF_MEMORY);
  CUdeviceptr candidate = round_up(arena_, alignment);
  for (const auto& [base, extent] : taken_) {
    if (candidate + size <= base) {
      break;
    }
    candidate = round_up(base + extent, alignment);
  }
  require(is_device(candidate + size - 1), CUDA_ERROR_OUT_OF_MEMORY);
  taken_[candidate] = size;
  return candidate;
}

}  // namespace cuda_stand_in
