#pragma once

#include <climits>
#include <optional>

#include "base/net_spec.hpp"
#include "base/socket.hpp"

namespace railyard::efa {

/// What `--net` says about one device.
struct Settings {
  enum class NidSize : std::uint8_t { small, large };

  static Result<Settings> parse(const RailSpec& spec);

  /// The IPv4 address of `ipif`, or else the host's primary one.
  std::optional<SocketAddress> host_address{};
  /// If it is not set, the NID is small where that can be had.
  std::optional<NidSize> nid{};
  unsigned max_handles = UINT_MAX;
};

}  // namespace railyard::efa
