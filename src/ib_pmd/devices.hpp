#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "verbs/device.hpp"

namespace railyard::ib {

/// A port of this machine.
struct FoundPort {
  std::shared_ptr<verbs::Device> device;  ///< a context for this port alone
  std::uint8_t number;
  std::string name;
  std::vector<std::string> interfaces;

  [[nodiscard]] bool has_interface(const std::string& interface) const {
    return std::ranges::find(interfaces, interface) != interfaces.end();
  }
};

/// Says that a device has been reset or removed, so that `select_ports` prepares for its return.
void note_lost_device(const std::string& name);

/// Finds the ports that `wanted` names, by device, `device:port` or interface, or all if it is
/// empty.
Result<std::vector<FoundPort>> select_ports(const std::string& wanted);

}  // namespace railyard::ib
