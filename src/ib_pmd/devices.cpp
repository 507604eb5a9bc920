#include "ib_pmd/devices.hpp"

#include <mutex>
#include <set>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "ib_pmd/address.hpp"
#include "ib_pmd/mlx5/library.hpp"
#include "verbs/cm.hpp"

namespace railyard::ib {
namespace {

// Like librdmacm's list of devices, these belong to the process.
std::mutex lost_mutex;
std::set<std::string> lost_devices;

/// A device that has just returned may not have its permissions yet, and must not be listed so.
void relist_lost_devices() {
  const std::scoped_lock lock(lost_mutex);
  const auto is_settled = [](const std::string& name) {
    return !lost_devices.contains(name) || verbs::Device::open(name);
  };
  if (!lost_devices.empty() &&
      std::ranges::all_of(verbs::list_devices(IBV_TRANSPORT_IB), is_settled)) {
    verbs::relist_cm_devices();
  }
}

Status find_ports(const std::string& device_name, std::vector<FoundPort>& ports) {
  for (unsigned number = 1, count = 1; number <= count; ++number) {
    auto device = verbs::Device::open(device_name);
    if (!device) {
      return device.error();
    }
    if ((*device)->limits().max_srq == 0) {
      return fail(Errc::no_device, "{} has no shared receive queues; use another device",
                  device_name);
    }
    count = (*device)->limits().phys_port_cnt;
    FoundPort port{.device = std::move(*device),
                   .number = static_cast<std::uint8_t>(number),
                   .name = fmt::format("{}:{}", device_name, number),
                   .interfaces = {}};
    for (const PortAddress& address : list_addresses(*port.device, port.number)) {
      if (!port.has_interface(address.interface)) {
        port.interfaces.push_back(address.interface);
      }
    }
    ports.push_back(std::move(port));
  }
  return {};
}

}  // namespace

void note_lost_device(const std::string& name) {
  const std::scoped_lock lock(lost_mutex);
  lost_devices.insert(name);
}

Result<std::vector<FoundPort>> select_ports(const std::string& wanted) {
  relist_lost_devices();
  std::vector<FoundPort> ports;
  for (const std::string& name : verbs::list_devices(IBV_TRANSPORT_IB)) {
    if (const Status found = find_ports(name, ports); !found) {
      if (wanted == name || wanted.starts_with(name + ':')) {
        return found.error();
      }
      // A container sees the host's devices, and can open only those that it was given.
      log(LogLevel::info, "{}", found.error().detail());
    }
  }
  if (wanted.empty()) {
    return ports;
  }
  std::vector<std::string> known;
  known.reserve(ports.size());
  for (const FoundPort& port : ports) {
    known.push_back(port.interfaces.empty()
                        ? port.name
                        : fmt::format("{} ({})", port.name, join(port.interfaces)));
  }
  std::erase_if(ports, [&](const FoundPort& port) {
    return wanted != port.name && wanted != port.device->name() && !port.has_interface(wanted);
  });
  if (ports.empty() && wanted.starts_with("mlx5") && !mlx5::library().status()) {
    return mlx5::library().status().error();  // libibverbs lists no device without its provider.
  }
  if (ports.empty()) {
    return fail(Errc::no_device, "there is no InfiniBand or RoCE device {}; this machine has {}",
                quote(wanted), known.empty() ? "none" : join(known));
  }
  return ports;
}

}  // namespace railyard::ib
