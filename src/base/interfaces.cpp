#include "base/interfaces.hpp"

#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>

#include "base/codec.hpp"
#include "base/errors.hpp"
#include "base/units.hpp"

// This has to follow <net/if.h>, whose definitions it would otherwise repeat.
#include <linux/if_bonding.h>

namespace railyard {
namespace {

unsigned count_bits(Bytes bytes) {
  unsigned count = 0;
  for (const std::byte byte : bytes) {
    count += static_cast<unsigned>(std::popcount(std::to_integer<unsigned>(byte)));
  }
  return count;
}

bool ask_driver(const Fd& socket, const Interface& interface, unsigned long request, void* answer) {
  ifreq question{};
  interface.name.copy(&question.ifr_name[0], IFNAMSIZ - 1);
  question.ifr_data = static_cast<char*>(answer);
  return ::ioctl(socket.get(), request, &question) == 0;
}

/// Values are 4 or 16 bytes long, so they need no padding.
void put_attribute(Encoder& message, unsigned short type, Bytes value) {
  message.put(rtattr{static_cast<unsigned short>(RTA_LENGTH(value.size())), type}).append(value);
}

/// Only a default route leads to an address that is reserved for documentation.
std::optional<NextHop> default_route(int family) {
  const auto nowhere =
      SocketAddress::parse(family == AF_INET ? "203.0.113.254" : "2001:db8:ffff::1");
  return nowhere ? next_hop(*nowhere) : std::nullopt;
}

/// Whether nothing about it suggests a cable, or a subnet with other hosts.
bool looks_isolated(const Interface& interface) {
  const std::string driver = link_info_of(interface).driver;
  const Bytes host = interface.address.host_bytes();
  const bool self_assigned = host[0] == std::byte{169} && host[1] == std::byte{254};
  return driver == "bridge" || driver == "dummy" || driver == "tun" || self_assigned ||
         interface.prefix_length == host.size() * 8;
}

}  // namespace

Result<std::vector<Interface>> list_all_interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) {
    return system_error("list the network interfaces");
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  const auto rank = [](const SocketAddress& address) {
    return std::pair(address.family() != AF_INET, address.is_link_local());
  };
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family == AF_INET || family == AF_INET6) {
      const SocketAddress address(*entry->ifa_addr);
      const unsigned index =
          address.zone() != 0 ? address.zone() : ::if_nametoindex(entry->ifa_name);
      interfaces.insert(
          std::ranges::upper_bound(interfaces, rank(address), {},
                                   [&](const Interface& one) { return rank(one.address); }),
          {entry->ifa_name, address, count_bits(SocketAddress(*entry->ifa_netmask).host_bytes()),
           (entry->ifa_flags & IFF_UP) != 0, (entry->ifa_flags & IFF_RUNNING) != 0, index});
    }
  }
  return interfaces;
}

std::vector<Interface> list_interfaces() {
  auto interfaces = list_all_interfaces().value_or(std::vector<Interface>());
  std::erase_if(interfaces, [](const Interface& interface) {
    return !interface.up || interface.address.is_link_local();
  });
  return interfaces;
}

bool is_own_address(const SocketAddress& address, std::span<const Interface> all) {
  return address.is_loopback() ||
         std::ranges::any_of(all, [&](const Interface& one) { return one.has(address); });
}

std::vector<Interface> siblings_of(const Interface& interface, std::span<const Interface> all) {
  std::vector<Interface> siblings;
  std::ranges::copy_if(all, std::back_inserter(siblings), [&](const Interface& other) {
    return other.index != interface.index && !other.address.is_link_local() &&
           !other.has(interface.address) && other.is_on_link(interface.address) &&
           interface.is_on_link(other.address);
  });
  return siblings;
}

bool serves_guests(const Interface& interface) {
  constexpr auto prefixes = std::to_array<std::string_view>(
      {"cali", "cbr", "cilium", "cni", "docker", "flannel", "incusbr", "kube-", "lxc", "lxdbr",
       "nodelocaldns", "podman", "tunl", "vboxnet", "veth", "virbr", "vmnet", "weave"});
  const std::string_view name = interface.name;
  // Docker names a network's bridge by its id, whereas `br-storage` may well have a cable.
  const bool named_by_id = name.starts_with("br-") && name.size() == IFNAMSIZ - 1 &&
                           name.find_first_not_of("0123456789abcdef", 3) == std::string_view::npos;
  return named_by_id || std::ranges::any_of(prefixes, [name](std::string_view prefix) {
           return name.starts_with(prefix);
         });
}

LinkInfo link_info_of(const Interface& interface) {
  // Unlike sysfs, which belongs to whoever mounted it, a socket sees this thread's namespace.
  const Fd socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  LinkInfo info;
  ethtool_drvinfo driver{};
  driver.cmd = ETHTOOL_GDRVINFO;
  if (ask_driver(socket, interface, SIOCETHTOOL, &driver)) {
    info.driver = &driver.driver[0];
  }
  ethtool_cmd link{};
  link.cmd = ETHTOOL_GSET;
  if (ask_driver(socket, interface, SIOCETHTOOL, &link) && ethtool_cmd_speed(&link) <= INT32_MAX) {
    info.mbit_per_s = ethtool_cmd_speed(&link);
  }
  ifbond bond{};
  if (ask_driver(socket, interface, SIOCBONDINFOQUERY, &bond) &&
      (bond.bond_mode == BOND_MODE_XOR || bond.bond_mode == BOND_MODE_8023AD)) {
    info.members = static_cast<unsigned>(std::max(bond.num_slaves, 1));
  }
  return info;
}

std::optional<NextHop> next_hop(const SocketAddress& to, const std::optional<SocketAddress>& from,
                                unsigned by) {
  rtmsg route{};
  route.rtm_family = static_cast<unsigned char>(to.family());
  route.rtm_dst_len = static_cast<unsigned char>(to.host_bytes().size() * 8);
  route.rtm_src_len = from ? route.rtm_dst_len : 0;
  Encoder body;
  body.put(route);
  put_attribute(body, RTA_DST, to.host_bytes());
  put_attribute(body, RTA_OIF, bytes_of(by));
  if (from) {
    put_attribute(body, RTA_SRC, from->host_bytes());
  }
  const nlmsghdr header{static_cast<std::uint32_t>(NLMSG_LENGTH(body.bytes().size())), RTM_GETROUTE,
                        NLM_F_REQUEST, 0, 0};
  const Buffer question = Encoder().put(header).append(body.bytes()).take();

  // The kernel answers inside the send.
  const Fd socket(::socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
  std::array<std::byte, kib> room{};
  ::send(socket.get(), question.data(), question.size(), 0);
  const ssize_t count = ::recv(socket.get(), room.data(), room.size(), 0);
  Decoder answer(Bytes(room).first(static_cast<std::size_t>(std::max<ssize_t>(count, 0))));
  if (answer.get<nlmsghdr>().nlmsg_type != RTM_NEWROUTE ||
      answer.get<rtmsg>().rtm_type != RTN_UNICAST) {
    return std::nullopt;
  }
  NextHop hop;
  for (Bytes rest = answer.rest(); rest.size() >= sizeof(rtattr);) {
    const auto attribute = load<rtattr>(rest.data());
    const std::size_t size = RTA_ALIGN(attribute.rta_len);
    if (size < sizeof attribute || size > rest.size()) {
      break;
    }
    const Bytes value = rest.first(attribute.rta_len).subspan(sizeof attribute);
    if (attribute.rta_type == RTA_OIF) {
      hop.interface = load<unsigned>(value.data());
    } else if (attribute.rta_type == RTA_PREFSRC) {
      hop.source = SocketAddress::of_host(value);
    } else if (attribute.rta_type == RTA_GATEWAY || attribute.rta_type == RTA_VIA) {
      hop.is_gateway = true;
    }
    rest = rest.subspan(size);
  }
  return hop;
}

std::optional<OutwardAddress> outward_address(int family) {
  auto candidates = list_all_interfaces().value_or(std::vector<Interface>());
  std::erase_if(candidates, [family](const Interface& one) {
    return !one.up || (family == AF_INET && one.address.family() != AF_INET);
  });
  const std::array routes = {default_route(AF_INET), default_route(AF_INET6)};
  const auto is_routed = [&routes](const Interface& one) {
    return !one.address.is_link_local() && std::ranges::any_of(routes, [&](const auto& route) {
      return route && route->source.same_host(one.address);
    });
  };
  const auto best = std::ranges::min_element(candidates, {}, [&](const Interface& one) {
    const bool routed = is_routed(one);
    return std::tuple(one.address.is_loopback(), !(routed && one.running),
                      !routed && serves_guests(one), one.address.is_link_local(), !one.running,
                      !routed && looks_isolated(one));
  });
  if (best == candidates.end()) {
    return std::nullopt;
  }
  const bool has_rival = std::ranges::any_of(candidates, [&best](const Interface& other) {
    return other.index != best->index && !other.address.is_loopback();
  });
  const bool is_doubtful = has_rival || serves_guests(*best) || !best->running;
  return OutwardAddress{best->address, is_doubtful && !(is_routed(*best) && best->running)};
}

std::optional<SocketAddress> primary_address() {
  const auto outward = outward_address(AF_INET);
  return outward ? std::optional(outward->address) : std::nullopt;
}

}  // namespace railyard
