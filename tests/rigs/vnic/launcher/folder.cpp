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

void add_to_sysfs(const fs::path& sys, Place place, const Hardware& hardware) {
  const std::string name = hardware.name.data();
  const std::string address = hardware.pci.data();
  const fs::path pci = sys / "devices" / ("pci" + address.substr(0, 7)) / address;
  put(pci / "vendor", printed("0x%04x", hardware.vendor));
  put(pci / "device", printed("0x%04x", hardware.part()));
  put(pci / "numa_node", "0");
  put(pci / "modalias", printed("pci:v%08Xd%08Xsv%08Xsd%08Xbc02sc00i00", hardware.vendor,
                                hardware.part(), hardware.vendor, hardware.part()));
  create_directories(sys / "bus/pci/drivers/efa");
  link(pci / "driver", sys / "bus/pci/drivers/efa");
  link(sys / "bus/pci/devices" / address, pci);

  const fs::path device = pci / "infiniband" / name;
  const Gid gid = place.gid();
  put(device / "node_type", "7: unspecified");
  put(device / "node_guid", to_text(std::span(gid).last(8)));
  put(device / "ports/1/gids/0", to_text(gid));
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
  link(sys / "class/infiniband_verbs" / file, verbs);
}

}  // namespace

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

  const Host host(draft);
  host.state().device_count = static_cast<std::uint32_t>(devices.size());
  for (std::uint16_t i = 0; const Hardware& hardware : devices) {
    host.devices()[i].hardware = hardware;
    add_to_sysfs(draft / "sys", {settings.host, i++}, hardware);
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
