#include "eth_pmd/settings.hpp"

#include <arpa/inet.h>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard::eth {
namespace {

constexpr unsigned ip_bits = 32;

bool is_unicast(Ip ip) {
  const std::uint32_t first_byte = rte_be_to_cpu_32(ip) >> 24U;
  return first_byte != 0 && first_byte != IN_LOOPBACKNET && first_byte < 224;
}

}  // namespace

std::optional<Ip> parse_ip(std::string_view text) {
  const auto address = SocketAddress::parse(text);
  if (!address || address->family() != AF_INET) {
    return std::nullopt;
  }
  const auto ip = load<Ip>(address->host_bytes().data());
  return is_unicast(ip) ? std::optional(ip) : std::nullopt;
}

std::string to_string(Ip ip) {
  std::array<char, INET_ADDRSTRLEN> text{};
  return ::inet_ntop(AF_INET, &ip, text.data(), text.size());
}

Result<Settings> Settings::parse(const RailSpec& spec) {
  if (const Status known = spec.allow_only({"ip", "gateway", "mtu"}); !known) {
    return known.error();
  }
  const std::string net = spec.net.to_string();
  const auto address = spec.settings.find("ip");
  if (address == spec.settings.end()) {
    return fail(Errc::bad_config,
                "{} has no address, and the kernel cannot give a DPDK port one; write it like "
                "{}({};ip=192.0.2.1/24)",
                net, net, spec.device.empty() ? "PORT" : printable(spec.device));
  }
  const auto fields = split(address->second, '/');
  const auto ip = parse_ip(fields.front());
  const auto prefix = parse_number(fields.size() == 2 ? fields[1] : "", 1, ip_bits);
  if (!ip || !prefix) {
    return fail(Errc::bad_config,
                "ip on {}: {} is not a host's IPv4 address with a prefix length; write it like "
                "192.0.2.1/24",
                net, quote(address->second));
  }
  const auto mtu = spec.number("mtu", 0, min_mtu, max_mtu);
  if (!mtu) {
    return mtu.error();
  }
  Settings settings{.ip = *ip,
                    .netmask = rte_cpu_to_be_32(UINT32_MAX << (ip_bits - *prefix)),
                    .mtu = static_cast<std::uint16_t>(*mtu)};
  if (const auto gateway = spec.settings.find("gateway"); gateway != spec.settings.end()) {
    settings.gateway = parse_ip(gateway->second);
    // A cloud may give a host a /32, and a gateway outside it.
    if (!settings.gateway || settings.gateway == ip ||
        (*prefix != ip_bits && !settings.is_neighbour(*settings.gateway))) {
      return fail(Errc::bad_config,
                  "gateway on {}: {} is not another host of the subnet of {}; name its router", net,
                  quote(gateway->second), printable(address->second));
    }
  }
  return settings;
}

}  // namespace railyard::eth
