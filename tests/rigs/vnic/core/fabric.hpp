// The fabric as one process sees it.
#pragma once

#include <chrono>

#include "core/port.hpp"

namespace vnic {

/// What the launcher passes on in the environment.
struct Settings {
  std::filesystem::path fabric;
  std::uint16_t host = 0;
  std::uint64_t seed = 1;
  bool in_order = false;
  std::uint32_t cm_loss_percent = 0;
  std::chrono::milliseconds timeout{500};

  static std::optional<Settings> from_environment();
  void to_environment() const;
};

class Fabric {
 public:
  explicit Fabric(Settings settings);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// Unique on this host, for the life of the fabric.
  [[nodiscard]] std::uint32_t process() const { return process_; }
  Claims& claims() { return claims_; }

  /// Null if there is no such device, or not yet.
  DeviceState* find(Place place);
  /// Of a host that find() has found.
  [[nodiscard]] HostState& host_of(Place place) const { return hosts_.at(place.host).state(); }
  /// Of a device that there is.
  Port port_at(Place place) { return {place, find(place)->hardware}; }
  bool connected(Place one, Place other);
  /// Of two that are connected: whether their traffic must wait.
  bool paused(Place one, Place other);

 private:
  Settings settings_;
  Claims claims_;
  std::map<std::uint32_t, Host> hosts_;
  std::uint32_t process_;
};

}  // namespace vnic
