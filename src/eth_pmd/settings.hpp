#pragma once

#include <optional>
#include <string>

#include "base/net_spec.hpp"
#include "eth_pmd/wire.hpp"

namespace railyard::eth {

std::optional<Ip> parse_ip(std::string_view text);
std::string to_string(Ip ip);

/// What `--net` says about one port.
struct Settings {
  static Result<Settings> parse(const RailSpec& spec);

  [[nodiscard]] bool is_neighbour(Ip other) const { return ((ip ^ other) & netmask) == 0; }
  /// Gives nothing if there is no route.
  [[nodiscard]] std::optional<Ip> next_hop(Ip to) const { return is_neighbour(to) ? to : gateway; }

  Ip ip = 0;
  Ip netmask = 0;
  std::optional<Ip> gateway{};
  std::uint16_t mtu = 0;  ///< 0: the port's own
};

}  // namespace railyard::eth
