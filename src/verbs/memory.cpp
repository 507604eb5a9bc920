#include "verbs/memory.hpp"

#include <unistd.h>

#include <string>

#include "base/errors.hpp"
#include "base/locked_memory.hpp"
#include "base/units.hpp"

namespace railyard::verbs {
namespace {

class Registration final : public pmd::Registration {
 public:
  Registration(std::shared_ptr<Device> device, MemoryRegion region, pmd::MemoryHandle keys)
      : device_(std::move(device)), region_(std::move(region)), handle_(keys) {}

  [[nodiscard]] pmd::MemoryHandle handle() const override { return handle_; }

 private:
  std::shared_ptr<Device> device_;
  MemoryRegion region_;
  pmd::MemoryHandle handle_;
};

}  // namespace

Error pinning_error(const Device& device, std::string_view action, std::size_t size, int number,
                    Errc otherwise) {
  // The kernel says EPERM when the limit is 0.
  if (const auto locked = number == ENOMEM || number == EPERM ? locked_memory() : std::nullopt) {
    // The kernel counts whole pages, and an unaligned range touches one more.
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const std::size_t need = locked->pinned + round_up(size, page) + page;
    if (need > locked->limit) {
      return fail(Errc::no_memory,
                  "cannot {} on {}: the locked-memory limit is {} and this process needs at least "
                  "{}; raise it with 'ulimit -l unlimited' (systemd: LimitMEMLOCK=infinity, "
                  "Docker: --ulimit memlock=-1)",
                  action, device.name(), format_size(locked->limit), format_size(need));
    }
  }
  return fail(
      otherwise, "cannot {} on {}: {}{}", action, device.name(), errno_text(number),
      number == EFAULT ? "; the range must be mapped, and writable if peers may write" : "");
}

Result<MemoryRegion> pin(const Device& device, MutableBytes memory, Rights rights,
                         const DmaBuf* exported) {
  const bool peers_write = rights == Rights::write || rights == Rights::read_write;
  // A writer reads a byte back to learn that its writes have landed, so the NIC must allow that.
  const unsigned remote = (rights != Rights::none ? unsigned{IBV_ACCESS_REMOTE_READ} : 0U) |
                          (peers_write ? unsigned{IBV_ACCESS_REMOTE_WRITE} : 0U);
  // On InfiniBand and RoCE nothing relies on the order in which writes land. Keeping it costs
  // bandwidth on some CPUs, and some firmware refuses to.
  const bool relaxed = device.context()->device->transport_type == IBV_TRANSPORT_IB;
  const unsigned common = remote | (relaxed ? unsigned{IBV_ACCESS_RELAXED_ORDERING} : 0U);
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  const auto register_with = [&](unsigned access) {
    return MemoryRegion(
        exported != nullptr
            ? ibv_reg_dmabuf_mr(device.domain(), exported->offset, memory.size(), address,
                                exported->fd, static_cast<int>(access))
            : ibv_reg_mr_iova2(device.domain(), memory.data(), memory.size(), address, access));
  };
  MemoryRegion region = register_with(common | IBV_ACCESS_LOCAL_WRITE);
  if (!region && errno == EFAULT && !peers_write) {
    region = register_with(common);
  }
  if (region) {
    return region;
  }
  const int number = errno;
  const std::string action = "register " + format_size(memory.size());
  const bool has_gone = number == EIO || number == ENODEV;
  Error failure = pinning_error(device, action, memory.size(), number,
                                has_gone ? Errc::no_device : Errc::mapping_failed);
  if (number != ENOMEM || failure.code() == Errc::no_memory) {
    return failure;
  }
  // The device does not say which of its two tables is full.
  return fail(Errc::no_memory,
              "cannot {} on {}: the device holds {} registrations and a fixed number of pages, for "
              "all processes together; register less memory, use huge pages, or make fewer, "
              "larger regions",
              action, device.name(), device.limits().max_mr);
}

Result<std::unique_ptr<pmd::Registration>> Registrar::add(MutableBytes memory, Rights rights,
                                                          const DmaBuf* exported) const {
  auto region = pin(*device_, memory, device_rights(rights), exported);
  if (!region) {
    return region.error();
  }
  const pmd::MemoryHandle handle = handle_of(**region);
  return std::make_unique<Registration>(device_, std::move(*region), handle);
}

}  // namespace railyard::verbs
