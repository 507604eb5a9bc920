#include "launcher/actions.hpp"

#include <thread>

#include "launcher/folder.hpp"

namespace vnic {
namespace {

using Action = Options::Action;

// The kernel cannot take an EFA from its users, so its removal ends only when they have let go.
void await_users(const std::filesystem::path& host_folder, Place place, const std::string& name) {
  using namespace std::chrono_literals;
  const Claims claims(host_folder);
  const auto deadline = std::chrono::steady_clock::now() + 1min;
  while (claims.held_by_others(place.device, Resource::context) > 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error(name + " cannot come back while a program has it open; close it");
    }
    std::this_thread::sleep_for(5ms);
  }
}

void change_device(const Options& options, const std::filesystem::path& host_folder, Place place,
                   DeviceState& device) {
  const std::string name = device.hardware.name.data();
  const bool efa = device.hardware.model == Model::efa;
  const auto sys = host_folder / "sys";
  switch (options.action) {
    case Action::cut:
      device.cut = true;
      break;
    case Action::pause:
      device.paused_until = options.pause_time
                                ? std::chrono::steady_clock::now() + *options.pause_time
                                : Moment::max();
      break;
    case Action::restore:
      device.cut = false;
      device.paused_until = Moment();
      break;
    case Action::remove:
      if (!device.removed()) {
        ++device.life;
        hide_device(sys, place, device.hardware);
      }
      break;
    case Action::add:
      if (device.removed()) {
        if (efa) {
          await_users(host_folder, place, name);
        }
        device.port_changes += device.port_changes % 2;
        ++device.life;
        show_device(sys, place, device.hardware);
      }
      break;
    default:
      expect(!efa, "an efa device raises no events; use --cut");
      expect(!device.removed(), name + " has been removed; use --add first");
      device.port_changes += device.port_up() != (options.action == Action::port_up) ? 1 : 0;
      show_port(sys, place, device.hardware, device.port_up());
  }
}

}  // namespace

void change_target(const Options& options, const std::filesystem::path& host_folder) {
  const Host host(host_folder);
  std::string names;
  bool found = false;
  for (std::uint16_t i = 0; DeviceState & device : host.devices()) {
    if (options.target == "all" || options.target == device.hardware.name.data()) {
      change_device(options, host_folder, {options.settings.host, i}, device);
      found = true;
    }
    names += std::string(" ") + device.hardware.name.data();
    ++i;
  }
  expect(found, "the host has no device '" + options.target + "'; it has" + names);
}

}  // namespace vnic
