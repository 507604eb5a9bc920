#include <fcntl.h>

#include <algorithm>
#include <cstdlib>

#include <fmt/core.h>

#include "base/fd.hpp"
#include "doctor/gather.hpp"

namespace railyard::doctor {
namespace {

/// Where libibverbs looks.
std::filesystem::path sysfs_class(std::string_view name) {
  const char* const root = std::getenv("SYSFS_PATH");
  return std::filesystem::path(root != nullptr ? root : "/sys") / "class" / name;
}

int error_opening(const std::string& file) {
  const Fd opened(::open(file.c_str(), O_RDWR | O_CLOEXEC));
  return opened ? 0 : errno;
}

/// The file in /dev/infiniband that serves a device, or one port of it; empty if there is none.
std::string device_file(std::string_view kind, std::string_view prefix, const std::string& device,
                        std::size_t port = 0) {
  const auto folder = sysfs_class(kind);
  for (const std::string& name : names_in(folder)) {
    if (name.starts_with(prefix) && text_in(folder / name / "ibdev") == device &&
        number_in(folder / name / "port") == port) {
      return "/dev/infiniband/" + name;
    }
  }
  return {};
}

RdmaPort read_port(const verbs::Device& device, std::uint8_t number, const ibv_port_attr& port) {
  RdmaPort facts{.name = fmt::format("{}:{}", device.name(), number),
                 .state = port.state,
                 .physical = static_cast<PhysicalState>(port.phys_state)};
  if (device.context()->device->transport_type != IBV_TRANSPORT_IB) {
    facts.name = device.name();
    facts.layer = LinkLayer::efa;
    return facts;
  }
  facts.mtu = bytes_of_mtu(port.active_mtu);
  facts.largest_mtu = bytes_of_mtu(port.max_mtu);
  facts.gids = device.gids(number).size();
  facts.addresses = ib::list_addresses(device, number);
  if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
    facts.layer = LinkLayer::ethernet;
    for (const ib::PortAddress& address : facts.addresses) {
      facts.interface_mtus[address.interface] =
          static_cast<unsigned>(number_in("/sys/class/net/" + address.interface + "/mtu"));
    }
    return facts;
  }
  facts.lid = port.lid;
  facts.manager_lid = port.sm_lid;
  const std::string umad = device_file("infiniband_mad", "umad", device.name(), number);
  facts.umad_error = umad.empty() ? ENOENT : error_opening(umad);
  return facts;
}

void read_ports(RdmaDevice& facts) {
  const auto device = verbs::Device::open(facts.name);
  if (!device) {
    facts.opened = device.error();
    return;
  }
  const ibv_transport_type transport = (*device)->context()->device->transport_type;
  if (transport == IBV_TRANSPORT_IB && (*device)->limits().max_srq == 0) {
    facts.unsupported = "it has no shared receive queues";
  } else if (transport != IBV_TRANSPORT_IB && facts.kernel_driver != "efa") {
    facts.unsupported = "it is not InfiniBand, RoCE or EFA";
  }
  const unsigned count = facts.unsupported.empty() ? (*device)->limits().phys_port_cnt : 0;
  for (unsigned port = 1; port <= count && facts.opened; ++port) {
    const auto number = static_cast<std::uint8_t>(port);
    if (const auto attributes = (*device)->port(number)) {
      facts.ports.push_back(read_port(**device, number, *attributes));
    } else {
      facts.opened = attributes.error();
    }
  }
}

std::vector<std::string> devices_with_providers() {
  std::vector<std::string> names;
  for (const auto transport :
       {IBV_TRANSPORT_UNKNOWN, IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP, IBV_TRANSPORT_USNIC,
        IBV_TRANSPORT_USNIC_UDP, IBV_TRANSPORT_UNSPECIFIED}) {
    std::ranges::move(verbs::list_devices(transport), std::back_inserter(names));
  }
  return names;
}

}  // namespace

RdmaFacts gather_rdma(const Topology& topology) {
  RdmaFacts facts{.rdma_cm_error = error_opening("/dev/infiniband/rdma_cm"),
                  .root = ::geteuid() == 0};
  // The kernel's list, since libibverbs leaves out in silence what it cannot use.
  const auto folder = sysfs_class("infiniband");
  const std::vector<std::string> served = devices_with_providers();
  for (const std::string& name : names_in(folder)) {
    std::error_code no_driver;
    RdmaDevice device{
        .name = name,
        .kernel_driver = read_symlink(folder / name / "device/driver", no_driver).filename(),
        .file = device_file("infiniband_verbs", "uverbs", name),
        .has_provider = std::ranges::count(served, name) != 0,
        .has_node_guid = text_in(folder / name / "node_guid") != "0000:0000:0000:0000"};
    device.file_error = device.file.empty() ? ENOENT : error_opening(device.file);
    if (device.file_error == 0 && device.has_provider) {
      read_ports(device);
    }
    facts.devices.push_back(std::move(device));
  }
  for (const topo::PartId nic : topology.machine().nics) {
    const topo::Part& part = topology.machine().parts[nic];
    if (part.pci && part.nic_kind() == topo::NicKind::rdma_without_driver) {
      facts.without_driver.push_back(part.pci->to_string());
    }
  }
  return facts;
}

}  // namespace railyard::doctor
