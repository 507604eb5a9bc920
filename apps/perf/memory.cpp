#include "perf/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "base/errors.hpp"

namespace railyard::perf {

Result<Memory> Memory::create(Node& node, MemoryKind kind, std::size_t size, Rights rights) {
  size = std::max(size, cache_line);  // a region cannot be empty
  Heap heap(nullptr, Unmap{size});
  if (kind == MemoryKind::heap) {
    void* const address =
        ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) {
      return system_error(fmt::format("allocate {}", format_size(size)));
    }
    heap.reset(static_cast<std::byte*>(address));
  }
  auto region =
      heap ? node.register_memory({heap.get(), size}, rights) : node.allocate(size, rights);
  if (!region) {
    return region.error();
  }
  return Memory(std::move(heap), std::move(*region));
}

Memory::Memory(Heap heap, Region region)
    : heap_(std::move(heap)), region_(std::move(region)), bytes_(region_.bytes()) {
  // Pages that were never written all read from one page of zeros, which would flatter a copy.
  std::memset(bytes_.data(), 0xa5, bytes_.size());
}

void Memory::Unmap::operator()(std::byte* address) const { ::munmap(address, size); }

}  // namespace railyard::perf
