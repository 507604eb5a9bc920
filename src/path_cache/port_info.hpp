#pragma once

#include <string>
#include <vector>

#include <railyard/paths.hpp>

namespace railyard::path_cache {

/// An InfiniBand port of this host, as the kernel last described it.
struct PortInfo {
  std::string device{};
  int number = 1;
  Gid gid{};
  bool active = false;
  std::uint16_t lid = 0;
  std::uint8_t lmc = 0;
  std::uint16_t manager_lid = 0;
  std::uint8_t manager_sl = 0;
  std::vector<std::uint16_t> pkeys{};

  /// The port's name, such as `mlx5_0:1`.
  [[nodiscard]] std::string name() const { return device + ':' + std::to_string(number); }

  friend bool operator==(const PortInfo&, const PortInfo&) = default;
};

/// Reads sysfs, so it needs no permission. RoCE ports are left out. It fails if the host has an
/// RDMA device but no libibumad.
Result<std::vector<PortInfo>> list_ports();

}  // namespace railyard::path_cache
