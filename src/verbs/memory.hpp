#pragma once

#include <memory>
#include <string_view>

#include "pmd/rail.hpp"
#include "verbs/loopback.hpp"

namespace railyard::verbs {

/// The error for a call that pins about `size` bytes and failed with errno `number`. If the
/// locked-memory limit explains it, it says so; if not, it has the code `otherwise`.
Error pinning_error(const Device& device, std::string_view action, std::size_t size, int number,
                    Errc otherwise);

/// Registers memory. The device may write it, unless it is mapped read-only and `rights` allow
/// that.
Result<MemoryRegion> pin(const Device& device, MutableBytes memory, Rights rights,
                         const DmaBuf* exported = nullptr);

/// A driver whose device has other rules overrides `max_size` and the two private functions.
class Registrar : public pmd::Registrar {
 public:
  explicit Registrar(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  [[nodiscard]] std::size_t max_size(std::size_t /*page_size*/) const override {
    return device_->limits().max_mr_size;
  }
  Result<std::unique_ptr<pmd::Registration>> register_memory(MutableBytes memory,
                                                             Rights rights) final {
    return add(memory, rights, nullptr);
  }
  Result<std::unique_ptr<pmd::Registration>> register_dma_buf(MutableBytes memory, Rights rights,
                                                              const DmaBuf& exported) final {
    return add(memory, rights, &exported);
  }
  void flush_writes(const std::byte* address, pmd::MemoryHandle handle) final {
    loopback_.flush_writes(address, static_cast<std::uint32_t>(handle.local));
  }

 private:
  [[nodiscard]] virtual Rights device_rights(Rights peers) const { return peers; }
  [[nodiscard]] virtual pmd::MemoryHandle handle_of(const ibv_mr& region) const {
    return {.local = region.lkey, .remote = region.rkey};
  }
  Result<std::unique_ptr<pmd::Registration>> add(MutableBytes memory, Rights rights,
                                                 const DmaBuf* exported) const;

  std::shared_ptr<Device> device_;
  Loopback loopback_{device_};
};

}  // namespace railyard::verbs
