#include "launcher/folder.hpp"

#include <fstream>

namespace vnic {
namespace {

namespace fs = std::filesystem;

/// libibverbs has 256 bytes for the whole path of a device's file.
constexpr std::size_t longest_sysfs_path = 128;

template <class... Values>
std::string printed(const char* format, Values... values) {
  std::array<char, 128> text{};
  std::snprintf(text.data(), text.size(), format, values...);
  return text.data();
}

void put(const fs::path& file, const std::string& line) {
  create_directories(file.parent_path());
  if (!(std::ofstream(file) << line << '\n' << std::flush)) {
    checked(-1, file);
  }
}

/// Relative, because the tree is moved when it is complete.
void link(const fs::path& name, const fs::path& target) {
  create_directories(name.parent_path());
  create_directory_symlink(target.lexically_relative(name.parent_path()), name);
}

fs::path interface_of(const fs::path& sys, const Port& port) {
  return sys / "class/net" / port.interface();
}

std::vector<fs::path> bond_members_of(const fs::path& sys, const Port& port) {
  std::vector<fs::path> members(port.hardware.bond_members);
  for (unsigned i = 0; fs::path & member : members) {
    member = sys / "class/net" / printed("roce%up%u", port.place.device, i++);
  }
  return members;
}

std::vector<fs::path> interfaces_of(const fs::path& sys, const Port& port) {
  auto all = bond_members_of(sys, port);
  if (port.has_interface()) {
    all.push_back(interface_of(sys, port));
  }
  return all;
}

fs::path pci_function_of(const fs::path& sys, const Hardware& hardware) {
  const std::string address = hardware.pci.data();
  return sys / "devices" / ("pci" + address.substr(0, 7)) / address;
}

void add_ipoib(const fs::path& sys, const Port& port) {
  const fs::path interface = interface_of(sys, port);
  std::string address = "00:00:00:48";  // flags and a QP number
  for (const std::uint8_t byte : port.place.gid()) {
    address += printed(":%02x", byte);
  }
  put(interface / "address", address);
  put(interface / "pkey", "0xffff");
  put(interface / "type", "32");
  put(interface / "mtu", std::to_string(port.mtu() - 4));
  link(interface / "device", pci_function_of(sys, port.hardware));
}

void describe_ethernet(const fs::path& interface, const Port& port, std::size_t links) {
  const Gid gid = port.place.gid();
  put(interface / "address",
      printed("02:76:%02x:%02x:%02x:%02x", gid[10], gid[13], gid[14], gid[15]));
  put(interface / "type", "1");
  put(interface / "mtu", std::to_string(port.mtu() + 476));  // 1500 for the usual 1024
  put(interface / "speed", std::to_string(links * port.gigabits() * 1000));
}

void add_ethernet(const fs::path& sys, const Port& port) {
  const fs::path interface = interface_of(sys, port);
  const fs::path pci = pci_function_of(sys, port.hardware);
  const auto members = bond_members_of(sys, port);
  describe_ethernet(interface, port, std::max<std::size_t>(1, members.size()));
  if (members.empty()) {
    link(interface / "device", pci);
    return;
  }
  std::string names;
  for (const fs::path& member : members) {
    describe_ethernet(member, port, 1);
    link(member / "device", pci);
    link(member / "master", interface);
    link(interface / ("lower_" + member.filename().string()), member);
    names += " " + member.filename().string();
  }
  put(interface / "bonding/slaves", names.substr(1));
  put(interface / "bonding/mode", "802.3ad 4");
  put(interface / "bonding/ad_num_ports", std::to_string(members.size()));
}

// The kernel refuses to read an empty entry's type, which libibverbs takes for version 1.
void add_roce_gids(const fs::path& folder, const Port& port) {
  for (std::uint32_t i = 0; i < port.gid_count(); ++i) {
    const std::string index = std::to_string(i);
    const auto framing = port.framing_at(i);
    put(folder / "gids" / index, to_text(framing ? Port::gid_of(port.place, *framing) : Gid()));
    put(folder / "gid_attrs/types" / index, framing && is_v2(*framing) ? "RoCE v2" : "IB/RoCE v1");
    if (framing) {
      put(folder / "gid_attrs/ndevs" / index, port.interface());
    }
  }
}

void add_mlx5_port(const fs::path& sys, const fs::path& folder, const Port& port) {
  constexpr std::array speeds{"EDR", "HDR", "NDR"};
  put(folder / "link_layer", port.hardware.roce ? "Ethernet" : "InfiniBand");
  put(folder / "lid", printed("0x%x", port.lid()));
  put(folder / "rate", printed("%u Gb/sec (4X %s)", port.gigabits(),
                               speeds.at(static_cast<std::size_t>(port.hardware.speed))));
  if (port.hardware.roce) {
    add_roce_gids(folder, port);
    add_ethernet(sys, port);
  } else if (port.hardware.ip) {
    add_ipoib(sys, port);
  }
  if (port.has_interface()) {
    put(interface_of(sys, port) / "ifindex", std::to_string(port.interface_index()));
  }
}

/// So that a listing of the folder still shows them.
void link_real_interfaces(const fs::path& sys) {
  create_directories(sys / "class/net");
  std::error_code ignored;
  for (const auto& real : fs::directory_iterator("/sys/class/net", ignored)) {
    if (const fs::path name = real.path().filename();
        !name.native().starts_with("ib") && !name.native().starts_with("bond")) {
      create_directory_symlink(real, sys / "class/net" / name, ignored);
    }
  }
}

void add_pci_function(const fs::path& sys, const Hardware& hardware) {
  const fs::path pci = pci_function_of(sys, hardware);
  put(pci / "vendor", printed("0x%04x", hardware.vendor()));
  put(pci / "device", printed("0x%04x", hardware.part()));
  put(pci / "numa_node", "0");
  put(pci / "modalias", printed("pci:v%08Xd%08Xsv%08Xsd%08Xbc02sc00i00", hardware.vendor(),
                                hardware.part(), hardware.vendor(), hardware.part()));
  const fs::path driver =
      sys / "bus/pci/drivers" / (hardware.model == Model::efa ? "efa" : "mlx5_core");
  create_directories(driver);
  link(pci / "driver", driver);
  link(sys / "bus/pci/devices" / hardware.pci.data(), pci);
}

}  // namespace

void show_port(const fs::path& sys, Place place, const Hardware& hardware, bool up) {
  put(sys / "class/infiniband" / hardware.name.data() / "ports/1/state",
      up ? "4: ACTIVE" : "1: DOWN");
  for (const fs::path& interface : interfaces_of(sys, {place, hardware})) {
    put(interface / "carrier", up ? "1" : "0");
    put(interface / "operstate", up ? "up" : "down");
  }
}

void show_device(const fs::path& sys, Place place, const Hardware& hardware) {
  const std::string name = hardware.name.data();
  const std::string address = hardware.pci.data();
  const fs::path pci = pci_function_of(sys, hardware);
  const bool efa = hardware.model == Model::efa;
  const fs::path device = pci / "infiniband" / name;
  const Port port{place, hardware};
  put(device / "node_type", efa ? "7: unspecified" : "1: CA");
  put(device / "node_guid", to_text(std::bit_cast<std::array<std::uint8_t, 8>>(port.node_guid())));
  put(device / "ports/1/gids/0", to_text(place.gid()));
  put(device / "ports/1/pkeys/0", "0xffff");
  // The kernel's link ends in the PCI address, and programs read it from there.
  create_directory_symlink("../../../" + address, device / "device");
  link(sys / "class/infiniband" / name, device);

  const std::string file = "uverbs" + std::to_string(place.device);
  const fs::path verbs = pci / "infiniband_verbs" / file;
  put(verbs / "ibdev", name);
  put(verbs / "abi_version", "1");
  put(verbs / "dev", printed("%u:%u", uverbs_major, first_uverbs_minor + place.device));
  create_directory_symlink("../../../" + address, verbs / "device");

  if (!efa) {
    add_mlx5_port(sys, device / "ports/1", port);
    show_port(sys, place, hardware, true);
  }
  link(sys / "class/infiniband_verbs" / file, verbs);  // last, since libibverbs begins there
}

void hide_device(const fs::path& sys, Place place, const Hardware& hardware) {
  remove(sys / "class/infiniband_verbs" / ("uverbs" + std::to_string(place.device)));
  remove(sys / "class/infiniband" / hardware.name.data());
  remove_all(pci_function_of(sys, hardware) / "infiniband_verbs");
  remove_all(pci_function_of(sys, hardware) / "infiniband");
  for (const fs::path& interface : interfaces_of(sys, {place, hardware})) {
    remove_all(interface);
  }
}

std::string to_text(std::span<const std::uint8_t> gid_or_guid) {
  std::string text;
  for (std::size_t i = 0; i < gid_or_guid.size(); i += 2) {
    text += printed(":%02x%02x", gid_or_guid[i], gid_or_guid[i + 1]);
  }
  return text.substr(1);
}

void create_host(const Settings& settings, const std::vector<Hardware>& devices) {
  create_directories(settings.fabric);
  std::string name = settings.fabric / ".new-XXXXXX";
  checked(mkdtemp(name.data()) ? 0 : -1, settings.fabric);
  const fs::path draft = name;
  create_directory(draft / "sockets");
  put(draft / "claims", "");
  put(draft / "state", "");
  resize_file(draft / "state", sizeof(HostState));
  put(draft / "sys/class/infiniband_verbs/abi_version", "6");
  if (devices.front().model == Model::mlx5) {
    put(draft / "sys/class/misc/rdma_cm/abi_version", "4");
  }

  const Host host(draft);
  host.state().device_count = static_cast<std::uint32_t>(devices.size());
  for (std::uint16_t i = 0; const Hardware& hardware : devices) {
    host.devices()[i].hardware = hardware;
    host.devices()[i].life = hardware.absent_at_first ? 1 : 0;
    add_pci_function(draft / "sys", hardware);
    if (!hardware.absent_at_first) {
      show_device(draft / "sys", {settings.host, i}, hardware);
    }
    ++i;
  }
  if (devices.front().model == Model::mlx5 && Port{{}, devices.front()}.has_interface()) {
    link_real_interfaces(draft / "sys");
  }
  std::error_code lost_the_race;
  rename(draft, Host::folder(settings.fabric, settings.host), lost_the_race);
  remove_all(draft);
}

fs::path sysfs_of(const Settings& settings) {
  fs::path sys = Host::folder(settings.fabric, settings.host) / "sys";
  if (sys.native().size() <= longest_sysfs_path) {
    return sys;
  }
  fs::path alias = printed("/tmp/vnic-%u-%zx", getuid(), hash_value(sys));
  std::error_code exists_already;
  create_directory_symlink(sys, alias, exists_already);
  if (read_symlink(alias) != sys) {
    throw std::runtime_error(alias.string() + " is in the way; remove it, or shorten --fabric");
  }
  return alias;
}

}  // namespace vnic
