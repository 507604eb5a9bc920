#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <railyard/result.hpp>

namespace railyard {

/// The kinds of net, from the most to the least preferred.
enum class NetType : std::uint8_t {
#define RAILYARD_DRIVER(net, ...) net,
#include "base/drivers.inc"
};

/// All that the layers above the drivers know about a kind of net.
struct NetTraits {
  NetType type;
  std::string_view name;
  std::string_view driver;
  /// A node without `--net` opens all of its devices.
  bool by_default = false;
  /// It reaches only this host, by one lane that fails only with its peer.
  bool same_host = false;
  /// The kernel closes its lanes when their process ends, so an open one shows that the peer lives.
  bool ends_with_process = false;
  // Its devices are the kernel's network interfaces, those of libibverbs, or EAL's ports.
  bool on_interface = false;
  bool on_verbs = false;
  bool on_eal_port = false;
};

inline constexpr std::array net_kinds = {
#define RAILYARD_DRIVER(net, folder, ...) \
  NetTraits{.type = NetType::net, .name = #net, .driver = #folder, __VA_ARGS__},
#include "base/drivers.inc"
};

constexpr const NetTraits& traits_of(NetType type) {
  return net_kinds.at(static_cast<std::size_t>(type));
}

/// The rails that can reach each other: `tcp`, `o2ib1`.
struct Net {
  NetType type = NetType::tcp;
  std::uint16_t number = 0;

  static Result<Net> parse(std::string_view text);
  [[nodiscard]] std::string to_string() const;
  [[nodiscard]] const NetTraits& traits() const { return traits_of(type); }
  [[nodiscard]] std::string_view driver() const { return traits().driver; }
  bool operator==(const Net&) const = default;
};

/// Names a rail: `10.0.0.5@o2ib1`, `fd00::5@tcp`, `fe80::5%eth0@tcp`, `0@shm`.
struct Nid {
  std::string address;  ///< in canonical form
  Net net;

  static Result<Nid> parse(std::string_view text);
  [[nodiscard]] std::string to_string() const;
  /// Whether it is an EFA NID of 16 bytes, which says where its rail is. A small one has 4.
  [[nodiscard]] bool is_large_efa() const {
    return net.type == NetType::efa && address.find(':') != std::string::npos;
  }
  bool operator==(const Nid&) const = default;
};

/// Where a node listens for discovery.
struct Endpoint {
  std::string host;  ///< empty for an EFA NID, until the peer table completes a small one
  std::uint16_t port = 0;
  std::optional<Nid> efa_nid{};

  /// Reads `HOST[:PORT]`, with an IPv6 address in brackets if a port follows.
  static Result<Endpoint> parse(std::string_view text, std::uint16_t port_if_absent);
  /// Reads a peer's address, which is `HOST[:PORT]` or `NID[:PORT]`.
  static Result<Endpoint> parse_peer(std::string_view text);
  [[nodiscard]] std::string to_string() const;
};

}  // namespace railyard
