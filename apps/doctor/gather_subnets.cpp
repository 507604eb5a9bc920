#include <algorithm>

#include "doctor/gather.hpp"
#include "tcp_pmd/shared_subnet.hpp"

namespace railyard::doctor {
namespace {

/// Makes up another host of the subnet, to ask the routing tables about.
std::optional<SocketAddress> some_neighbour(const Interface& interface) {
  for (unsigned difference = 1; difference <= UINT8_MAX; ++difference) {
    const Bytes own = interface.address.host_bytes();
    Buffer host(own.begin(), own.end());
    host.back() ^= static_cast<std::byte>(difference);
    // An address of this host and a broadcast address have no next hop.
    if (const auto address = SocketAddress::of_host(host);
        interface.is_on_link(address) && next_hop(address)) {
      return address;
    }
  }
  return std::nullopt;
}

bool has_loose_arp(const Interface& interface) {
  const bool answers_for_all = tcp::ipv4_setting(interface, "arp_ignore") == 0 &&
                               tcp::ipv4_setting(interface, "arp_filter") == 0;
  return interface.address.family() == AF_INET &&
         (answers_for_all || tcp::ipv4_setting(interface, "arp_announce") != 2);
}

}  // namespace

std::vector<SharedSubnet> gather_subnets(std::span<const NodeStatus::Rail> rails) {
  const std::vector<Interface> all = list_interfaces();
  std::vector<SharedSubnet> shared;
  for (const Interface& interface : all) {
    const std::vector<Interface> siblings = siblings_of(interface, all);
    const auto has_rail = [&](std::string_view driver) {
      return std::ranges::any_of(rails, [&](const NodeStatus::Rail& rail) {
        return rail.driver == driver && rail.nid.starts_with(interface.address.host() + '@');
      });
    };
    const auto neighbour = !siblings.empty() && (has_rail("tcp") || has_rail("ib"))
                               ? some_neighbour(interface)
                               : std::nullopt;
    if (neighbour) {
      const auto pin = tcp::pinning_for(interface, *neighbour, all);
      shared.push_back({.interface = interface.name,
                        .sibling = siblings.front().name,
                        .rdma = has_rail("ib"),
                        .routed = pin && *pin != tcp::Pin::needed,
                        .pinnable = pin || !has_rail("tcp") ? Status() : pin.error(),
                        .shares_arp = std::ranges::any_of(siblings, has_loose_arp)});
    }
  }
  return shared;
}

}  // namespace railyard::doctor
