#include "ipoib.hpp"

#include <net/if.h>
#include <netinet/in.h>

#include <string_view>

#include "core/engine.hpp"
#include "core/fabric.hpp"

namespace vnic::ipoib {
namespace {

struct Interface {
  ifaddrs entry;
  sockaddr_in address;
  sockaddr_in mask;
  std::array<char, 4> name;
};

constinit std::array<Interface, max_ib_devices> interfaces{};

sockaddr_in ipv4(std::uint32_t ip) {
  return {.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(ip)}, .sin_zero = {}};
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
  if (folder && (rest.empty() || rest == "/" || rest.starts_with("/ib"))) {
    std::snprintf(moved_.data(), moved_.size(), "%s%s", folder, path + real.size());
    path_ = moved_.data();
  }
}

void append_interfaces(ifaddrs& list) {
  const Unseen unseen;
  const auto settings = Settings::from_environment();
  if (!settings || !std::getenv("VNIC_INTERFACES")) {
    return;
  }
  const Host host(Host::folder(settings->fabric, settings->host));
  ifaddrs* first = nullptr;
  for (auto i = static_cast<std::uint16_t>(host.devices().size()); i-- > 0;) {
    const DeviceState& device = host.devices()[i];
    if (device.removed()) {
      continue;
    }
    // Another thread may be reading these, so none of them passes through a wrong value.
    Interface& interface = interfaces.at(i);
    interface.name = {'i', 'b', static_cast<char>('0' + i), '\0'};
    interface.address = ipv4(Place{settings->host, i}.ip());
    interface.mask = ipv4(0xffff'0000);
    interface.entry.ifa_name = interface.name.data();
    interface.entry.ifa_flags = IFF_UP | (device.port_up() ? IFF_RUNNING : 0);
    interface.entry.ifa_addr = reinterpret_cast<sockaddr*>(&interface.address);
    interface.entry.ifa_netmask = reinterpret_cast<sockaddr*>(&interface.mask);
    interface.entry.ifa_next = std::exchange(first, &interface.entry);
  }
  ifaddrs* last = &list;
  while (last->ifa_next) {
    last = last->ifa_next;
  }
  last->ifa_next = first;
}

}  // namespace vnic::ipoib
