#include "efa_pmd/nic.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <filesystem>

#include "base/errors.hpp"
#include "efa_pmd/library.hpp"
#include "verbs/memory.hpp"

namespace railyard::efa {
namespace {

// This bit has a name only since rdma-core 46, and no earlier library reports it. Spelling it out
// lets a program that was built against an older library write when it runs with a newer one.
constexpr unsigned can_write = 1U << 3U;
#ifdef RAILYARD_EFADV_HAS_WRITE
static_assert(can_write == EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE);
#endif

constexpr std::uint16_t first_part = 0xefa0;

// Some devices refuse a longer registration that peers may write, and do not advertise the limit.
constexpr std::size_t max_pages_per_registration = std::size_t{1} << 20U;

std::optional<std::array<std::uint8_t, 2>> slot_of(const verbs::Device& device) {
  const std::filesystem::path folder =
      static_cast<const char*>(device.context()->device->ibdev_path);
  std::error_code ignored;
  const std::string address = std::filesystem::canonical(folder / "device", ignored).filename();
  unsigned bus = 0;
  unsigned slot = 0;
  unsigned function = 0;
  if (std::sscanf(address.c_str(), "%*8x:%2x:%2x.%1x", &bus, &slot, &function) != 3) {
    return std::nullopt;
  }
  return {{static_cast<std::uint8_t>(bus), static_cast<std::uint8_t>(slot << 3U | function)}};
}

/// Gives null for a device that is not an EFA.
Result<std::shared_ptr<const Nic>> open_nic(const std::string& name) {
  const auto device = library().status() ? verbs::Device::open(name) : library().status().error();
  if (!device) {
    return device.error();
  }
  ibv_context* const context = (*device)->context();
  efadv_device_attr limits{};
  const int error = library().query_device(context, &limits, sizeof limits);
  if (error == EOPNOTSUPP) {
    return std::shared_ptr<const Nic>();
  }
  if (error != 0) {
    return system_error("query " + name, error);
  }
  const auto port = (*device)->port(1);
  if (!port) {
    return port.error();
  }
  ibv_gid gid{};
  if (ibv_query_gid(context, 1, 0, &gid) != 0) {
    return system_error("read the address of " + name);
  }
  const auto has = [&limits](unsigned capability) {
    return (limits.device_caps & capability) != 0;
  };
  const bool copies =
      has(EFADV_DEVICE_ATTR_CAPS_RDMA_READ) && limits.max_rdma_size >= pmd::max_copy_size;
  return std::shared_ptr<const Nic>(
      new Nic{.device = *device,
              .name = name,
              .gid = std::bit_cast<Gid>(gid),
              .caps = {.reads = static_cast<std::uint8_t>(copies),
                       .writes = static_cast<std::uint8_t>(copies && has(can_write)),
                       .part = static_cast<std::uint16_t>((*device)->limits().vendor_part_id)},
              .retries_rnr = has(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY),
              .inline_size = limits.inline_buf_size,
              .max_sends = limits.max_sq_wr,
              .max_receives = limits.max_rq_wr,
              .max_send_size = port->max_msg_sz,
              .slot = slot_of(**device)});
}

class Registrar final : public verbs::Registrar {
 public:
  explicit Registrar(const Nic& nic)
      : verbs::Registrar(nic.device), writes_(nic.caps.writes != 0) {}

  /// Both limits count pages, and an unaligned range touches one more.
  [[nodiscard]] std::size_t max_size(std::size_t page_size) const override {
    const std::size_t advertised = verbs::Registrar::max_size(page_size);
    return std::min(advertised, max_pages_per_registration * page_size) - page_size;
  }

 private:
  /// Any region may be the source of a put that its target reads. The device refuses a right that
  /// it has no operation for.
  [[nodiscard]] Rights device_rights(Rights peers) const override {
    const bool peers_write = peers == Rights::write || peers == Rights::read_write;
    return peers_write && writes_ ? Rights::read_write : Rights::read;
  }
  [[nodiscard]] pmd::MemoryHandle handle_of(const ibv_mr& region) const override {
    const std::uint64_t keys = join_keys(region.lkey, region.rkey);
    return {.local = keys, .remote = keys};
  }

  bool writes_;
};

}  // namespace

FoundNics find_nics() {
  // An EFA's transport is "unspecified", or "unknown" on old kernels.
  std::vector<std::string> names = verbs::list_devices(IBV_TRANSPORT_UNSPECIFIED);
  std::ranges::move(verbs::list_devices(IBV_TRANSPORT_UNKNOWN), std::back_inserter(names));
  FoundNics found;
  for (const std::string& name : names) {
    if (auto nic = open_nic(name); !nic) {
      found.failures.emplace_back(name, nic.error());
    } else if (*nic) {
      found.nics.push_back(std::move(*nic));
    }
  }
  return found;
}

Error defunct_error(const Nic& nic) {
  return fail(Errc::no_device, "{} has failed, or was reset or removed; see `dmesg`", nic.name);
}

std::shared_ptr<pmd::Registrar> make_registrar(const std::shared_ptr<const Nic>& nic) {
  return nic->caps.reads != 0 ? std::make_shared<Registrar>(*nic) : nullptr;
}

CommonCaps in_common(DeviceCaps one, DeviceCaps other) {
  // RDMA does not work between the first generation and any later one.
  const bool reads =
      one.reads != 0 && other.reads != 0 && (one.part == first_part) == (other.part == first_part);
  return {.reads = reads, .writes = reads && one.writes != 0 && other.writes != 0};
}

std::string to_string(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return ::inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
}

}  // namespace railyard::efa
