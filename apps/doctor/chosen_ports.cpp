#include "doctor/chosen_ports.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace railyard::doctor {
namespace {

bool has_interface(const RdmaPort& port, const std::string& name) {
  return std::ranges::count(port.addresses, name, &ib::PortAddress::interface) != 0;
}

std::optional<RailSpec> spec_of(const RdmaDevice& device, const RdmaPort& port,
                                const Requirements& requirements) {
  if (requirements.nets.empty()) {
    return RailSpec();
  }
  const NetType type = port.layer == LinkLayer::efa ? NetType::efa : NetType::o2ib;
  const auto found = std::ranges::find_if(requirements.nets, [&](const RailSpec& spec) {
    return spec.net.type == type && (spec.device.empty() || spec.device == device.name ||
                                     spec.device == port.name || has_interface(port, spec.device));
  });
  return found == requirements.nets.end() ? std::nullopt : std::optional(*found);
}

ChosenPort choose(const RdmaPort& port, const RailSpec& spec) {
  // The trial node reports a setting that does not parse.
  const ib::Settings settings = ib::Settings::parse(spec).value_or(ib::Settings());
  const std::string interface = has_interface(port, spec.device) ? spec.device : "";
  return {.port = port,
          .address = ib::choose_address(port.addresses, interface, settings),
          .mtu = std::min(port.mtu, bytes_of_mtu(settings.mtu)),
          .mtu_is_set = spec.settings.contains("mtu"),
          .severity = spec.device.empty() ? Verdict::warning : Verdict::failure};
}

}  // namespace

bool ChosenPort::active() const {
  return port.state == IBV_PORT_ACTIVE || port.state == IBV_PORT_ACTIVE_DEFER;
}

bool ChosenPort::has_link() const {
  const bool awaits_manager = port.state == IBV_PORT_INIT || port.state == IBV_PORT_ARMED;
  return active() || (port.layer == LinkLayer::infiniband && awaits_manager);
}

bool ChosenPort::usable() const {
  return active() && (port.layer != LinkLayer::ethernet || address) &&
         (port.layer != LinkLayer::infiniband || (port.lid != 0 && port.gids != 0));
}

bool wants_rdma(const Requirements& requirements) {
  return requirements.nets.empty() ||
         std::ranges::any_of(requirements.nets,
                             [](const RailSpec& spec) { return spec.net.traits().on_verbs; });
}

std::vector<ChosenPort> chosen_ports(const Facts& facts) {
  std::vector<ChosenPort> chosen;
  for (const RdmaDevice& device : facts.rdma.devices) {
    for (const RdmaPort& port : device.ports) {
      if (const auto spec = spec_of(device, port, facts.requirements)) {
        chosen.push_back(choose(port, *spec));
      }
    }
  }
  if (std::ranges::none_of(chosen, &ChosenPort::usable)) {
    for (ChosenPort& port : chosen) {
      port.severity = Verdict::failure;
    }
  }
  return chosen;
}

Verdict severity_of_losing(const RdmaDevice& device, const Facts& facts) {
  const bool named = std::ranges::any_of(facts.requirements.nets, [&](const RailSpec& spec) {
    return spec.device == device.name || spec.device.starts_with(device.name + ':');
  });
  return named || std::ranges::none_of(chosen_ports(facts), &ChosenPort::usable) ? Verdict::failure
                                                                                 : Verdict::warning;
}

Finding without_rdma(const Facts& facts, std::string_view lacking) {
  if (!wants_rdma(facts.requirements)) {
    return not_applicable("--net has no RDMA");
  }
  return not_applicable(fmt::format("no {}", facts.rdma.devices.empty() ? "RDMA device" : lacking));
}

}  // namespace railyard::doctor
