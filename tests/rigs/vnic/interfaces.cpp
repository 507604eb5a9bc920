#include "interfaces.hpp"

#include <net/if.h>
#include <netinet/in.h>

#include <string_view>

#include "core/engine.hpp"
#include "core/fabric.hpp"

namespace vnic::interfaces {
namespace {

struct Interface {
  ifaddrs entry;
  sockaddr_in address;
  sockaddr_in mask;
  std::array<char, IF_NAMESIZE> name;
};

constinit std::array<Interface, max_ib_devices> entries{};

sockaddr_in ipv4(std::uint32_t ip) {
  return {.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(ip)}, .sin_zero = {}};
}

/// Calls `visit(port, device)` for each port that has an interface, the last one first.
template <class Visit>
void for_each_interface(Visit visit) {
  const Unseen unseen;
  const auto settings = Settings::from_environment();
  if (!settings || !std::getenv("VNIC_INTERFACES")) {
    return;
  }
  const Host host(Host::folder(settings->fabric, settings->host));
  for (auto i = static_cast<std::uint16_t>(host.devices().size()); i-- > 0;) {
    if (const DeviceState& device = host.devices()[i]; !device.removed()) {
      visit(Port{{settings->host, i}, device.hardware}, device);
    }
  }
}

}  // namespace

SysfsPath::SysfsPath(const char* path) : path_(path) {
  constexpr std::string_view real = "/sys/class/net";
  const std::string_view name = path ? path : "";
  if (!name.starts_with(real)) {
    return;
  }
  const std::string_view rest = name.substr(real.size());
  const char* folder = std::getenv("VNIC_INTERFACES");
  if (folder && (rest.empty() || rest == "/" || rest.starts_with("/ib") ||
                 rest.starts_with("/roce") || rest.starts_with("/bond"))) {
    std::snprintf(moved_.data(), moved_.size(), "%s%s", folder, path + real.size());
    path_ = moved_.data();
  }
}

void append_to(ifaddrs& list) {
  ifaddrs* first = nullptr;
  for_each_interface([&](const Port& port, const DeviceState& device) {
    if (!port.hardware.ip) {
      return;
    }
    // Another thread may be reading these, so none of them passes through a wrong value.
    Interface& interface = entries.at(port.place.device);
    port.interface().copy(interface.name.data(), interface.name.size());
    interface.address = ipv4(port.place.ip());
    interface.mask = ipv4(port.hardware.one_ip_subnet ? 0xfff8'0000 : 0xffff'0000);
    interface.entry.ifa_name = interface.name.data();
    interface.entry.ifa_flags = IFF_UP | (device.port_up() ? IFF_RUNNING : 0);
    interface.entry.ifa_addr = reinterpret_cast<sockaddr*>(&interface.address);
    interface.entry.ifa_netmask = reinterpret_cast<sockaddr*>(&interface.mask);
    interface.entry.ifa_next = std::exchange(first, &interface.entry);
  });
  ifaddrs* last = &list;
  while (last->ifa_next) {
    last = last->ifa_next;
  }
  last->ifa_next = first;
}

std::optional<unsigned> index_of(const std::string& name) {
  std::optional<unsigned> index;
  for_each_interface([&](const Port& port, const DeviceState&) {
    if (port.interface() == name) {
      index = port.interface_index();
    }
  });
  return index;
}

std::optional<std::string> name_of(unsigned index) {
  std::optional<std::string> name;
  for_each_interface([&](const Port& port, const DeviceState&) {
    if (port.interface_index() == index) {
      name = port.interface();
    }
  });
  return name;
}

}  // namespace vnic::interfaces
