#include "nic.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "../vnic/core/peer_memory.hpp"
#include "driver.hpp"

namespace cuda_stand_in {
namespace {

constexpr std::size_t bar1_page = 64 << 10;
constexpr auto time_over_c2c = std::chrono::milliseconds(10);

/// Empty unless all of the range is memory of one GPU that a NIC may reach.
std::vector<Piece> reachable_pieces(const Driver& driver, CUdeviceptr address, std::size_t size) {
  auto pieces = driver.memory.pieces(address, size, true);
  const bool fit = std::ranges::all_of(pieces, [&](const Piece& piece) {
    return piece.allocation->rdma_capable &&
           piece.allocation->device == pieces[0].allocation->device;
  });
  return fit ? pieces : std::vector<Piece>();
}

std::vector<Bus::Part> parts_of(const std::vector<Piece>& pieces) {
  std::vector<Bus::Part> parts;
  parts.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    parts.push_back({piece.allocation->block, piece.offset, piece.size});
  }
  return parts;
}

/// Short if the parts end before the range does.
std::vector<Bus::Part> slice(const std::vector<Bus::Part>& parts, std::size_t offset,
                             std::size_t size) {
  std::vector<Bus::Part> within;
  for (const Bus::Part& part : parts) {
    const std::size_t skipped = std::min(offset, part.size);
    const std::size_t taken = std::min(size, part.size - skipped);
    if (taken > 0) {
      within.push_back({part.block, part.offset + skipped, taken});
    }
    offset -= skipped;
    size -= taken;
  }
  return within;
}

std::size_t size_of(const std::vector<Bus::Part>& parts) {
  std::size_t size = 0;
  for (const Bus::Part& part : parts) {
    size += part.size;
  }
  return size;
}

}  // namespace

/// Whole pages, mapped once more and side by side. The NIC's range begins `lead` bytes in.
class NicMapping final : public vnic::PeerMapping {
 public:
  NicMapping(CUdeviceptr first_page, std::size_t lead, std::vector<Bus::Part> pages)
      : address(first_page),
        parts(std::move(pages)),
        size(size_of(parts)),
        lead_(lead),
        window_(static_cast<std::byte*>(
            mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
    for (std::byte* at = window_; const Bus::Part& part : parts) {
      if (mremap(part.block->data() + part.offset, 0, part.size, MREMAP_MAYMOVE | MREMAP_FIXED,
                 at) != at) {
        die(std::string("cannot map GPU memory for a NIC: ") + std::strerror(errno));
      }
      at += part.size;
    }
  }
  NicMapping(const NicMapping&) = delete;
  NicMapping& operator=(const NicMapping&) = delete;

  ~NicMapping() override {
    const std::scoped_lock lock(Driver::get().mutex);
    Driver::get().bus.mappings.erase(this);
    munmap(window_, size);
  }

  [[nodiscard]] std::byte* data() const override { return window_ + lead_; }

  [[nodiscard]] bool reachable() const override {
    const std::scoped_lock lock(Driver::get().mutex);
    return !broken && !Driver::get().settings.acs &&
           std::ranges::none_of(pinned, [](const auto& allocation) {
             return allocation.expired() || allocation.lock()->gone;
           });
  }

  void write(std::size_t offset, std::span<const std::byte> bytes) override {
    Driver& driver = Driver::get();
    const std::scoped_lock lock(driver.mutex);
    if (driver.settings.c2c || !driver.settings.ordered) {
      for (const Bus::Part& part : slice(parts, lead_ + offset, bytes.size())) {
        part.block->freeze(part.offset, part.size);
        if (driver.settings.c2c) {
          driver.bus.arrivals[part.block][nic] = std::chrono::steady_clock::now() + time_over_c2c;
        } else {
          driver.bus.unflushed.insert(part.block);
        }
      }
    }
    std::ranges::copy(bytes, data() + offset);
    driver.counters["bytes_from_nic"] += bytes.size();
  }

  void note_read() override {
    Driver& driver = Driver::get();
    const std::scoped_lock lock(driver.mutex);
    for (auto& [weak, by_nic] : driver.bus.arrivals) {
      if (const auto block = weak.lock();
          block && block->name().device == parts[0].block->name().device) {
        driver.counters["flushes_by_nic"] += by_nic.erase(nic);
      }
    }
  }

  const CUdeviceptr address;
  const std::vector<Bus::Part> parts;
  const std::size_t size;
  /// What peermem takes back when it is freed.
  std::vector<std::weak_ptr<Allocation>> pinned;
  bool broken = false;

 private:
  std::size_t lead_;
  std::byte* window_;
};

void Bus::forget_closed_dma_bufs() {
  std::erase_if(dma_bufs, [](const auto& entry) {
    pollfd writer{entry.second.writer, 0, 0};
    return poll(&writer, 1, 0) == 1 && close(writer.fd) == 0;
  });
}

std::uint64_t Bus::bar1_used(int device) const {
  std::set<std::pair<const Block*, std::size_t>> pages;
  for (const NicMapping* mapping : mappings) {
    for (const auto& [block, offset, size] : mapping->parts) {
      for (std::size_t page = offset / bar1_page;
           block->name().device == device && page * bar1_page < offset + size; ++page) {
        pages.emplace(block.get(), page);
      }
    }
  }
  return pages.size() * bar1_page;
}

void Bus::land_writes() {
  const auto now = std::chrono::steady_clock::now();
  std::erase_if(arrivals, [now](const auto& entry) {
    const bool landed =
        std::ranges::all_of(entry.second, [now](const auto& each) { return each.second <= now; });
    if (const auto block = entry.first.lock(); block && landed) {
      block->flush();
    }
    return landed;
  });
}

void Bus::break_mappings(CUdeviceptr address) const {
  for (NicMapping* mapping : mappings) {
    mapping->broken |= address - mapping->address < mapping->size;
  }
}

namespace {

/// Returns an errno. What it leaves in `mapping` must be destroyed without the lock.
int map_for_nic(Driver& driver, int dma_buf, std::uint64_t start, std::uint64_t length,
                std::unique_ptr<NicMapping>& mapping) {
  const std::size_t lead = start % page_size();
  const std::size_t size = round_up(lead + length, page_size());
  if (dma_buf >= 0) {
    struct stat status{};
    if (fstat(dma_buf, &status) != 0 || !S_ISFIFO(status.st_mode) ||
        !driver.bus.dma_bufs.contains(status.st_ino)) {
      return EINVAL;
    }
    const Bus::DmaBuf& exported = driver.bus.dma_bufs.at(status.st_ino);
    auto parts = slice(exported.parts, start - lead, size);
    if (size_of(parts) != size) {
      return EINVAL;
    }
    mapping = std::make_unique<NicMapping>(exported.address + start - lead, lead, std::move(parts));
  } else {
    const auto pieces = reachable_pieces(driver, start - lead, size);
    if (pieces.empty() || !driver.settings.peermem) {
      return EFAULT;
    }
    mapping = std::make_unique<NicMapping>(start - lead, lead, parts_of(pieces));
    for (const Piece& piece : pieces) {
      mapping->pinned.push_back(piece.allocation);
    }
  }
  driver.bus.mappings.insert(mapping.get());
  if (driver.settings.bar1 != Settings::unlimited &&
      driver.bus.bar1_used(mapping->parts[0].block->name().device) > driver.settings.bar1) {
    driver.bus.mappings.erase(mapping.get());
    return ENOMEM;
  }
  return driver.settings.failure_of("nic_map");
}

}  // namespace

extern "C" int vnic_map_peer_memory(int dma_buf, std::uint64_t start, std::uint64_t length,
                                    vnic::PeerMapping** result) {
  Driver& driver = Driver::get();
  std::unique_ptr<NicMapping> mapping;
  const std::scoped_lock lock(driver.mutex);
  ++driver.counters["nic_map"];
  driver.scheduler.settle();
  const int error = map_for_nic(driver, dma_buf, start, length, mapping);
  *result = error == 0 ? mapping.release() : nullptr;
  return error;
}

extern "C" CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address,
                                                  std::size_t size, CUmemRangeHandleType type,
                                                  unsigned long long flags) {
  return call(__func__, [&](Driver& driver) {
    driver.current();
    require(driver.settings.dma_buf && flags == 0, CUDA_ERROR_NOT_SUPPORTED);
    require(handle && type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
    driver.insist(address % page_size() == 0 && size % page_size() == 0, CUDA_ERROR_INVALID_VALUE,
                  "the range is not aligned to host pages");
    const auto pieces = reachable_pieces(driver, address, size);
    require(!pieces.empty());
    driver.bus.forget_closed_dma_bufs();
    std::array<int, 2> ends{};
    struct stat status{};
    require(pipe2(ends.data(), O_CLOEXEC) == 0 && fstat(ends[0], &status) == 0,
            CUDA_ERROR_OPERATING_SYSTEM);
    driver.bus.dma_bufs[status.st_ino] = {ends[1], address, parts_of(pieces)};
    *static_cast<int*>(handle) = ends[0];
  });
}

extern "C" CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target,
                                               CUflushGPUDirectRDMAWritesScope scope) {
  return call(__func__, [&](Driver& driver) {
    const Context& context = driver.current();
    context.check();
    require(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX);
    require(scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER ||
            scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES);
    std::erase_if(driver.bus.unflushed, [&](const auto& weak) {
      const auto block = weak.lock();
      const bool own = block && block->name().device == context.device;
      if (own) {
        block->flush();
      }
      return own || !block;
    });
  });
}

}  // namespace cuda_stand_in
