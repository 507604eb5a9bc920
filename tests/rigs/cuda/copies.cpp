// The calls that copy and fill. Bytes move only when their turn in the stream has come.
#include <algorithm>
#include <cstring>
#include <optional>

#include "driver.hpp"

namespace cuda_stand_in {
namespace {

/// One end of a copy.
class Operand {
 public:
  Operand(Driver& driver, CUdeviceptr address, std::size_t size, bool written)
      : address_(address), pieces_(driver.memory.pieces(address, size)) {
    const bool known = driver.memory.is_device(address) || driver.memory.find(address) != nullptr;
    driver.insist(address != 0 && (!known || !pieces_.empty()), CUDA_ERROR_INVALID_VALUE,
                  "the range is not within one allocation");
    for (const Piece& piece : pieces_) {
      const Allocation& allocation = *piece.allocation;
      driver.insist(allocation.kind != Kind::chunk ||
                        (written ? allocation.writers : allocation.readers).any(),
                    CUDA_ERROR_INVALID_VALUE, "cuMemSetAccess has not allowed it");
    }
  }

  [[nodiscard]] bool pageable() const { return pieces_.empty(); }
  [[nodiscard]] bool on_device() const { return !pageable() && first().kind != Kind::pinned; }
  [[nodiscard]] bool cpu_sees() const { return pageable() || !first().block; }
  [[nodiscard]] bool sync_memops() const { return !pageable() && first().sync_memops; }
  [[nodiscard]] bool gone() const {
    return std::ranges::any_of(pieces_, [](const Piece& piece) { return piece.allocation->gone; });
  }
  [[nodiscard]] bool freed_by_owner() const {
    return !pageable() && first().kind == Kind::imported && first().block->header().freed;
  }

  void read(std::span<std::byte> into) const {
    if (cpu_sees()) {
      std::memcpy(into.data(), reinterpret_cast<void*>(address_), into.size());
    } else {
      for_each(into, &Block::read);
    }
  }

  void write(std::span<const std::byte> bytes) const {
    if (cpu_sees()) {
      std::memcpy(reinterpret_cast<void*>(address_), bytes.data(), bytes.size());
    } else {
      for_each(bytes, &Block::write);
    }
  }

 private:
  [[nodiscard]] const Allocation& first() const { return *pieces_.front().allocation; }

  template <class Bytes, class Access>
  void for_each(Bytes bytes, Access access) const {
    for (const Piece& piece : pieces_) {
      const Bytes part = bytes.first(std::min(bytes.size(), piece.size));
      std::invoke(access, *piece.allocation->block, piece.offset, part);
      bytes = bytes.subspan(part.size());
    }
  }

  CUdeviceptr address_;
  std::vector<Piece> pieces_;
};

/// Its bytes come from `from` when it runs, or else it has had them since the call.
struct Copy {
  void operator()() {
    Driver& driver = Driver::get();
    if (context->fault != CUDA_SUCCESS) {
      return;
    }
    if (to.gone() || (from && from->gone())) {
      context->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
      return;
    }
    if (to.freed_by_owner() || (from && from->freed_by_owner())) {
      driver.note_misuse("a copy used an IPC mapping whose owner had freed the memory");
    }
    driver.bus.land_writes();
    if (from) {
      bytes.resize(size);
      from->read(bytes);
    }
    if (asynchronous) {
      context->fault = static_cast<CUresult>(driver.settings.failure_of("completion"));
    }
    to.write(std::span(bytes).first(context->fault == CUDA_SUCCESS ? size : size / 2));
    driver.counters[counter] += context->fault == CUDA_SUCCESS ? size : 0;
  }

  Operand to;
  std::optional<Operand> from;
  std::size_t size;
  const char* counter;
  std::vector<std::byte> bytes{};
  Context* context = nullptr;
  bool asynchronous = false;
};

/// Without a stream, the call is one of the synchronous ones.
void submit(Driver& driver, Copy copy, std::optional<CUstream> handle, bool blocks) {
  const bool sync_memops = (driver.current().flags & CU_CTX_SYNC_MEMOPS) != 0 ||
                           copy.to.sync_memops() || (copy.from && copy.from->sync_memops());
  const auto stream = driver.stream(handle.value_or(nullptr));
  stream->context->check();
  copy.context = stream->context;
  copy.asynchronous = handle.has_value();
  const auto released = [&driver, asynchronous = copy.asynchronous] {
    return !asynchronous || !driver.held;
  };
  const Mark mark = driver.scheduler.add(stream, {released, std::move(copy)});
  if (blocks || (!handle && sync_memops)) {
    driver.scheduler.wait(mark);
    stream->context->check();
  }
}

enum class Side : std::uint8_t { any, device, host };

// What blocks follows "API synchronization behavior" in the driver's manual.
void copy(Driver& driver, CUdeviceptr destination, CUdeviceptr source, std::size_t size,
          std::optional<CUstream> stream, Side to_side = Side::any, Side from_side = Side::any) {
  driver.current();
  if (size == 0) {
    return;
  }
  const Operand to(driver, destination, size, true);
  const Operand from(driver, source, size, false);
  const auto fits = [](const Operand& operand, Side side) {
    return side == Side::any || (side == Side::device ? !operand.pageable() : operand.cpu_sees());
  };
  driver.insist(fits(to, to_side) && fits(from, from_side), CUDA_ERROR_INVALID_VALUE,
                "a pointer is of the wrong kind");
  constexpr std::array counters{"bytes_host_to_host", "bytes_host_to_device",
                                "bytes_device_to_host", "bytes_device_to_device"};
  Copy work{to, from, size, counters.at((from.on_device() ? 2U : 0U) + (to.on_device() ? 1U : 0U))};
  if (from.pageable()) {
    if (!stream) {
      driver.scheduler.wait(driver.scheduler.add(driver.current().legacy, {}));
    }
    work.bytes.resize(size);
    from.read(work.bytes);
    work.from.reset();
  }
  driver.counters["pageable_async_copies"] += stream && (from.pageable() || to.pageable()) ? 1 : 0;
  const bool blocks = to.pageable() || (!to.on_device() && !from.on_device()) ||
                      (!stream && (to.cpu_sees() || (from.cpu_sees() && !from.pageable())));
  submit(driver, std::move(work), stream, blocks);
}

void fill(Driver& driver, CUdeviceptr destination, unsigned char value, std::size_t size,
          std::optional<CUstream> stream) {
  driver.current();
  if (size == 0) {
    return;
  }
  const Operand to(driver, destination, size, true);
  driver.insist(!to.pageable(), CUDA_ERROR_INVALID_VALUE, "the memory is pageable");
  submit(driver, {to, std::nullopt, size, "bytes_set", std::vector(size, std::byte{value})}, stream,
         !stream && !to.on_device());
}

}  // namespace

extern "C" {

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return call(__func__, [&](Driver& driver) { copy(driver, to, from, size, stream); });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  return call(__func__, [&](Driver& driver) { copy(driver, to, from, size, std::nullopt); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, std::size_t size) {
  return call(__func__, [&](Driver& driver) {
    copy(driver, to, reinterpret_cast<CUdeviceptr>(from), size, std::nullopt, Side::device,
         Side::host);
  });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, std::size_t size) {
  return call(__func__, [&](Driver& driver) {
    copy(driver, reinterpret_cast<CUdeviceptr>(to), from, size, std::nullopt, Side::host,
         Side::device);
  });
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  return call(__func__, [&](Driver& driver) {
    copy(driver, to, from, size, std::nullopt, Side::device, Side::device);
  });
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, std::size_t size) {
  return call(__func__, [&](Driver& driver) { fill(driver, to, value, size, std::nullopt); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t size, CUstream stream) {
  return call(__func__, [&](Driver& driver) { fill(driver, to, value, size, stream); });
}

}  // extern "C"
}  // namespace cuda_stand_in
