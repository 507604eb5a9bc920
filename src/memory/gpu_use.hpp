#pragma once

#include <map>

#include "memory/providers.hpp"

namespace railyard {

/// The setting `gpu-memory`.
enum class GpuMemory : std::uint8_t { automatic, direct, staged, off };

/// The setting `gpu-mapping`.
enum class AllowedMapping : std::uint8_t { any, dma_buf, peer_memory };

/// How a NIC reaches a device's memory.
enum class GpuMapping : std::uint8_t { staged, dma_buf, peer_memory };

/// One node's use of one device. It outlasts the device's provider. Any thread may use it.
struct GpuUse {
  const std::string name;
  const std::string pci;
  /// Its place among the topology's GPUs, if it is there.
  const std::optional<unsigned> index;
  const GpuMemory mode;
  const AllowedMapping allowed;

  std::atomic<std::uint64_t> staged_bytes = 0;
  std::atomic<std::uint64_t> ipc_bytes = 0;
  std::mutex mutex{};
  std::map<unsigned, GpuMapping> latest_by_rail{};
  bool warned = false;  ///< of a fall back to staging
};

/// Device memory as a node sees it.
struct DevicePlace : DeviceMemory {
  std::shared_ptr<GpuUse> use{};

  explicit operator bool() const { return device != nullptr; }
  /// Fails if the setting `gpu-memory` forbids staging.
  [[nodiscard]] Status may_stage() const;
  /// Whether a message is too short to be worth mapping, at either end.
  [[nodiscard]] bool stages_message(std::size_t size) const {
    return size < 256 * kib && use->mode != GpuMemory::direct;
  }
};

}  // namespace railyard
