#include "perf/memory.hpp"

#include <sys/mman.h>

#include <algorithm>

#include <railyard/device.hpp>

#include "base/errors.hpp"
#include "perf/checker.hpp"

namespace railyard::perf {
namespace {

/// Host pages that were never written all read from one page of zeros, which would flatter a copy.
/// A GPU's may still hold an earlier test's payloads, which would pass for this one's.
Status overwrite(MutableBytes bytes) {
  const Buffer filler(std::min(bytes.size(), mib), std::byte{0xa5});
  Status status;
  for (std::size_t offset = 0; status && offset < bytes.size(); offset += filler.size()) {
    const MutableBytes rest = bytes.subspan(offset);
    status = copy_memory(rest, Bytes(filler).first(std::min(filler.size(), rest.size())));
  }
  return status;
}

}  // namespace

Result<Memory> Memory::create(Node& node, const Location& location, const Plan& plan,
                              Plan::Layout layout) {
  const std::size_t size = std::max(plan.buffer_size(), cache_line);  // a region cannot be empty
  const bool on_gpu = location.kind == MemoryKind::cuda;
  Heap heap(nullptr, Unmap{size});
  if (location.kind == MemoryKind::heap) {
    void* const address =
        ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) {
      return system_error(fmt::format("allocate {}", format_size(size)));
    }
    heap.reset(static_cast<std::byte*>(address));
  }
  const auto allocate = [&] {
    return on_gpu ? node.allocate_on(fmt::format("cuda:{}", location.gpu), size)
                  : node.allocate(size);
  };
  auto region = heap ? node.register_memory({heap.get(), size}) : allocate();
  if (!region) {
    return region.error();
  }
  if (auto written = overwrite(region->bytes()); !written) {
    return written.error();
  }
  Memory memory(plan, layout, std::move(heap), std::move(*region));
  memory.host_copy_.resize(on_gpu && plan.verify ? plan.bytes() : 0);
  return memory;
}

Memory::Memory(const Plan& plan, Plan::Layout layout, Heap heap, Region region)
    : plan_(plan),
      layout_(layout),
      heap_(std::move(heap)),
      region_(std::move(region)),
      bytes_(region_.bytes()) {}

Status Memory::fill(std::size_t slot, std::uint64_t number) {
  const MutableBytes bytes = host_copy_.empty() ? slot_bytes(slot) : host_copy_;
  for (std::size_t page = 0; page < plan_.pages; ++page) {
    fill_page(page_in(bytes, page), number, page);
  }
  return host_copy_.empty() ? Status() : copy_memory(slot_bytes(slot), host_copy_);
}

Result<bool> Memory::holds(std::size_t slot, std::uint64_t number) {
  MutableBytes bytes = slot_bytes(slot);
  if (!host_copy_.empty()) {
    if (auto copied = copy_memory(host_copy_, bytes); !copied) {
      return copied.error();
    }
    bytes = host_copy_;
  }
  bool intact = true;
  for (std::size_t page = 0; intact && page < plan_.pages; ++page) {
    intact = page_matches(page_in(bytes, page), number, page);
  }
  return intact;
}

MutableBytes Memory::slot_bytes(std::size_t slot) const {
  return bytes_.subspan(slot * plan_.slot_size(), plan_.bytes());
}

MutableBytes Memory::page_in(MutableBytes slot, std::size_t page) const {
  return slot.subspan((plan_.*layout_)(0, page), plan_.size);
}

void Memory::Unmap::operator()(std::byte* address) const { ::munmap(address, size); }

}  // namespace railyard::perf
