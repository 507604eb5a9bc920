#include "tcp_pmd/shared_subnet.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard::tcp {
namespace {

constexpr std::uint16_t discard_port = 9;

/// An address may be listed under a label, as in `eth0:1`.
std::string link_name(const Interface& interface) {
  return interface.name.substr(0, interface.name.find(':'));
}

bool may_pin(const Interface& interface) {
  const Fd socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return pin_to_interface(socket, interface.index) || errno != EPERM;
}

/// What keeps `interface` from carrying a connection that the routes give to a sibling.
std::optional<std::string> obstacle_to_pinning(const Interface& interface,
                                               const SocketAddress& peer) {
  const std::string name = link_name(interface);
  const auto hop = next_hop(peer, interface.address, interface.index);
  if (!interface.is_on_link(peer) && !(hop && hop->is_gateway)) {
    return fmt::format(
        "has no route of its own to {0}; add one, as with `ip route add default via GATEWAY dev "
        "{1} metric 200`",
        peer.host(), name);
  }
  if (filters_strictly(interface)) {
    return fmt::format(
        "strict rp_filter drops what arrives on it; run `sysctl net/ipv4/conf/{}/rp_filter=2`",
        name);
  }
  if (!may_pin(interface)) {
    return "this kernel lets only CAP_NET_RAW choose between them; grant that, or route by source "
           "address with `ip rule`";
  }
  return std::nullopt;
}

}  // namespace

unsigned ipv4_setting(const Interface& interface, std::string_view name) {
  const auto read = [name](const std::string& scope) {
    const auto text =
        read_small_file(fmt::format("/proc/sys/net/ipv4/conf/{}/{}", scope, name), kib);
    return static_cast<unsigned>(parse_number(trim(text.value_or("")), 0, UINT8_MAX).value_or(0));
  };
  return std::max(read("all"), read(link_name(interface)));
}

bool filters_strictly(const Interface& interface) {
  return interface.address.family() == AF_INET && ipv4_setting(interface, "rp_filter") == 1;
}

Result<Pin> pinning_for(const Interface& interface, const SocketAddress& peer,
                        std::span<const Interface> all) {
  const std::vector<Interface> siblings = siblings_of(interface, all);
  const auto usual = siblings.empty() ? std::nullopt : next_hop(peer, interface.address);
  if (!usual) {
    return Pin::none;
  }
  const auto sibling = std::ranges::find(siblings, usual->interface, &Interface::index);
  if (sibling == siblings.end()) {
    return usual->interface == interface.index && may_pin(interface) ? Pin::optional : Pin::none;
  }
  if (const auto obstacle = obstacle_to_pinning(interface, peer)) {
    return fail(Errc::unreachable, "{} shares its subnet with {}, and {}", interface.name,
                sibling->name, *obstacle);
  }
  return Pin::needed;
}

void announce_address(const Interface& interface, std::span<const Interface> all) {
  // Asking for a sibling's address makes the kernel broadcast ARP requests that nobody answers, and
  // each of them tells the neighbours which MAC address the sender's IP address has. IPv6 has no
  // need of this, since only the interface that has an address answers for it.
  const std::vector<Interface> siblings = siblings_of(interface, all);
  if (interface.address.family() == AF_INET && !siblings.empty()) {
    std::ignore = connect_tcp(siblings.front().address.with_port(discard_port), interface.address,
                              interface.index);
  }
}

}  // namespace railyard::tcp
