#pragma once

#include <cstdint>
#include <optional>

#include <infiniband/verbs.h>

#include "base/net_spec.hpp"

namespace railyard::ib {

enum class Transport : std::uint8_t { rc, xrc };

/// What may follow a device in `--net`. docs/infiniband.md explains each.
struct Settings {
  enum class Path : std::uint8_t { verbs, direct };

  std::uint8_t timeout = 17;     ///< 4.096 us x 2^17: half a second
  std::uint8_t retry_count = 6;  ///< with 7, Soft-RoCE never gives up
  std::uint8_t rnr_timer = 12;   ///< 0.64 ms, where rdma_cm would leave 655 ms
  unsigned max_lanes = 1024;
  ibv_mtu mtu = IBV_MTU_4096;
  std::optional<std::uint8_t> tclass;
  std::optional<std::uint8_t> sl;
  std::optional<std::uint8_t> gid_index;
  std::optional<std::uint16_t> pkey;
  /// If it is not set, XRC is used where it saves queue pairs.
  std::optional<Transport> transport;
  /// If it is not set, the queues are direct on an mlx5.
  std::optional<Path> path;

  static Result<Settings> parse(const RailSpec& spec);
  /// Refuses what this kind of port cannot honour.
  Status check_against(const ibv_port_attr& port) const;
};

}  // namespace railyard::ib
