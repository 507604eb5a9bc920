#include "core/fabric.hpp"

namespace vnic {

std::optional<Settings> Settings::from_environment() {
  const char* fabric = std::getenv("VNIC_FABRIC");
  if (!fabric) {
    return std::nullopt;
  }
  const auto number = [](const char* name) {
    const char* text = std::getenv(name);
    if (!text) {
      die(std::string(name) + " is not set; start the program with tools/vnic");
    }
    return std::strtoull(text, nullptr, 10);
  };
  return Settings{.fabric = fabric,
                  .host = static_cast<std::uint16_t>(number("VNIC_HOST")),
                  .seed = number("VNIC_SEED"),
                  .in_order = number("VNIC_IN_ORDER") != 0,
                  .cm_loss_percent = static_cast<std::uint32_t>(number("VNIC_CM_LOSS")),
                  .timeout = std::chrono::milliseconds(number("VNIC_TIMEOUT_MS"))};
}

void Settings::to_environment() const {
  setenv("VNIC_FABRIC", fabric.c_str(), 1);
  setenv("VNIC_HOST", std::to_string(host).c_str(), 1);
  setenv("VNIC_SEED", std::to_string(seed).c_str(), 1);
  setenv("VNIC_IN_ORDER", in_order ? "1" : "0", 1);
  setenv("VNIC_CM_LOSS", std::to_string(cm_loss_percent).c_str(), 1);
  setenv("VNIC_TIMEOUT_MS", std::to_string(timeout.count()).c_str(), 1);
}

Fabric::Fabric(Settings settings)
    : settings_(std::move(settings)), claims_(Host::folder(settings_.fabric, settings_.host)) {
  const auto own =
      hosts_.try_emplace(settings_.host, Host::folder(settings_.fabric, settings_.host));
  process_ = ++own.first->second.state().last_process;
}

DeviceState* Fabric::find(Place place) {
  auto host = hosts_.find(place.host);
  if (host == hosts_.end()) {
    const auto folder = Host::folder(settings_.fabric, place.host);
    if (!exists(folder / "state")) {
      return nullptr;
    }
    host = hosts_.try_emplace(place.host, folder).first;
  }
  const auto devices = host->second.devices();
  return place.device < devices.size() ? &devices[place.device] : nullptr;
}

bool Fabric::connected(Place one, Place other) {
  const auto plugged_in = [this](Place place) {
    const DeviceState* device = find(place);
    return device && !device->cut && device->port_up();
  };
  const auto network_of = [this](Place place) {
    const Hardware& hardware = find(place)->hardware;
    return std::pair(hardware.switch_number, hardware.roce);
  };
  return plugged_in(one) && plugged_in(other) && network_of(one) == network_of(other);
}

bool Fabric::paused(Place one, Place other) {
  return std::max(find(one)->paused_until.load(), find(other)->paused_until.load()) >
         std::chrono::steady_clock::now();
}

}  // namespace vnic
