#include "launcher/options.hpp"

#include <algorithm>
#include <sstream>

namespace vnic {
namespace {

constexpr unsigned first_devfn = 79;
constexpr auto device_actions = std::to_array<std::pair<std::string_view, Options::Action>>({
    {"--cut", Options::Action::cut},
    {"--pause", Options::Action::pause},
    {"--restore", Options::Action::restore},
    {"--port-down", Options::Action::port_down},
    {"--port-up", Options::Action::port_up},
    {"--remove", Options::Action::remove},
    {"--add", Options::Action::add},
});

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list + ",");
  for (std::string item; std::getline(stream, item, ',');) {
    items.push_back(item);
  }
  return items;
}

std::string pci_address(unsigned domain, unsigned bus, unsigned devfn) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%04x:%02x:%02x.%x", domain, bus, devfn / 8, devfn % 8);
  return text.data();
}

std::string parse_pci(const std::string& text) {
  std::istringstream stream(std::ranges::count(text, ':') == 1 ? "0:" + text : text);
  std::array<unsigned, 4> parts{};
  std::string marks(3, ' ');
  stream >> std::hex >> parts[0] >> marks[0] >> parts[1] >> marks[1] >> parts[2] >> marks[2] >>
      parts[3];
  expect(!stream.fail() && stream.eof() && marks == "::." && parts[0] <= 0xffff &&
             parts[1] <= 0xff && parts[2] < 32 && parts[3] < 8,
         "--pci takes [DOMAIN:]BUS:DEV.FN in hexadecimal, such as 00:09.7, not '" + text + "'");
  return pci_address(parts[0], parts[1], parts[2] * 8 + parts[3]);
}

bool is_device_name(const std::string& name) {
  return !name.empty() && name.size() < sizeof Hardware::name &&
         std::ranges::all_of(
             name,
             [](unsigned char letter) {
               return std::isalnum(letter) != 0 || letter == '_' || letter == '-';
             });
}

template <std::size_t size>
void assign(std::array<char, size>& field, const std::string& text) {
  field = {};
  text.copy(field.data(), size - 1);
}

}  // namespace

const char* const Options::usage =
    R"(usage: tools/vnic --fabric DIR --host N --device MODEL[:COUNT] [OPTION]... -- COMMAND...
       tools/vnic --fabric DIR --host N ACTION DEVICE|all
       tools/vnic --fabric DIR --host N --stats

Runs a command on a simulated host, whose RDMA devices reach those of the other hosts in DIR.

The host's hardware, fixed by the first command that runs on it:
  --device efa|mlx5[:COUNT]     one device, or up to 256 of efa or 8 of mlx5
  --name NAME,...               one for each device (efa_0, efa_1, ...)
  --pci [DOMAIN:]BUS:DEV.FN,... one for each device (00:09.7, 00:0a.0, ...)
  --absent NAME,...             devices that appear only with --add
Its devices. A value holds for all of them, and a list has one for each:
  --switch N                    only devices on the same switch reach each other (0)
  --late-writes MS              how long after its acknowledgement a write reaches memory (5)
  --max-mr N                    registrations (65536)
  --max-mr-size BYTES           the longest of them (efa: 1 TiB)
  --max-pages N                 pages in all registrations (efa: 25165824)
  --max-writable-pages N        pages in one that peers may write (efa: 1048576)
  --mr-time US, --page-time NS  what a registration takes, and each of its pages (0)
  --untouched                   do not fault registered pages in
Of efa:
  --generation send|read|write  the most that a device can do (write)
  --max-ah N                    address handles (4096)
  --ignore-qkeys                serve packets whatever their qkey
  --ignore-rdma-qkeys           do so only for RDMA
Of mlx5:
  --max-qp N                    queue pairs (4096)
  --relaxed-only                refuse a registration without relaxed ordering
  --speed edr|hdr|ndr           100, 200 or 400 Gb/s (edr)
  --mtu BYTES                   the active MTU (4096, or with --roce 1024)
  --grh-required                the port needs a global routing header
  --virtual-function            its node GUID is 0
  --one-ip-subnet               rdma_cm accepts only on the first device
  --roce                        the link layer is Ethernet
  --gid-holes N                 with --roce: empty GIDs before those for IPv4 (0)
  --bond N                      with --roce: the interface is a bond of N members (0)
  --no-ip, --no-xrc, --no-blueflame, --no-thread-domains
For this command and its children:
  --seed N                      seeds the reordering (1)
  --in-order                    turns it off
  --timeout MS                  how long work waits for a device that is cut (500)
  --cm-loss PERCENT             how many of its rdma_cm messages are lost (0)
Actions:
  --cut, --pause, --restore     lose a device's traffic; hold it back; end either
  --for MS                      with --pause: end it after so long
  --port-down, --port-up        of mlx5
  --remove, --add               take a device from the host; bring it back
)";

Options::Options(int count, char** words) {
  for (int i = 1; i < count && !command; ++i) {
    const std::string_view option = words[i];
    given_.insert(option);
    if (option == "--help" || option == "-h") {
      action = Action::help;
      return;
    }
    if (option == "--") {
      command = words + i + 1;
    } else if (option == "--in-order") {
      settings.in_order = true;
    } else if (option == "--stats") {
      choose(Action::stats);
    } else if (const auto* described = HardwareOption::find(option)) {
      hardware_.emplace_back(described,
                             split(described->takes_value && ++i < count ? words[i] : ""));
    } else {
      set(option, i + 1 < count ? words[i + 1] : "");
      ++i;
    }
  }
  expect(given_.contains("--fabric") && given_.contains("--host"),
         "--fabric DIR and --host N are required; see --help");
  expect((action == Action::run) == (command != nullptr && *command != nullptr),
         "give either a command after --, or an action such as --cut or --stats");
  expect(!pause_time || action == Action::pause, "--for goes only with --pause");
}

void Options::choose(Action chosen) {
  expect(action == Action::run, "give only one action, such as --cut or --stats");
  action = chosen;
}

void Options::set(std::string_view option, const std::string& value) {
  const auto* named = std::ranges::find_if(
      device_actions, [option](const auto& entry) { return entry.first == option; });
  if (option == "--fabric") {
    expect(!value.empty(), "--fabric takes a folder");
    settings.fabric = std::filesystem::absolute(value);
  } else if (option == "--host") {
    settings.host = number_in<std::uint16_t>(option, value, 0, max_hosts - 1);
  } else if (option == "--seed") {
    settings.seed = number_in<std::uint64_t>(option, value, 0, UINT64_MAX);
  } else if (option == "--timeout") {
    settings.timeout = std::chrono::milliseconds(number_in(option, value, 1, 3'600'000));
  } else if (option == "--cm-loss") {
    settings.cm_loss_percent = number_in(option, value, 0U, 100U);
  } else if (named != device_actions.end()) {
    choose(named->second);
    target = value;
  } else if (option == "--device") {
    const std::string name = value.substr(0, value.find(':'));
    const auto* found = std::ranges::find(model_names, name);
    expect(found != model_names.end(), "there is no device model '" + name + "'; use efa or mlx5");
    model_ = static_cast<Model>(found - model_names.begin());
    device_count_ = name == value ? 1
                                  : number_in(name + ":COUNT", value.substr(name.size() + 1), 1U,
                                              model_ == Model::efa ? max_devices : max_ib_devices);
  } else if (option == "--for") {
    pause_time = std::chrono::milliseconds(number_in(option, value, 1, 3'600'000));
  } else if (option == "--absent") {
    absent_ = split(value);
  } else if (option == "--name") {
    names_ = split(value);
    expect(std::ranges::all_of(names_, is_device_name) &&
               std::set(names_.begin(), names_.end()).size() == names_.size(),
           "--name takes different names of up to 63 letters, digits, '_' and '-'");
  } else if (option == "--pci") {
    addresses_ = split(value);
    std::ranges::transform(addresses_, addresses_.begin(), parse_pci);
    expect(std::set(addresses_.begin(), addresses_.end()).size() == addresses_.size(),
           "--pci names an address twice; give each device its own");
  } else {
    expect(false, "there is no option '" + std::string(option) + "'; see --help");
  }
}

void Options::check_model(Model model) const {
  for (const auto& [option, values] : hardware_) {
    expect(option->only_for.value_or(model) == model,
           std::string(option->name) + " is not an option of " + std::string(name_of(model)) +
               "; see --help");
  }
  expect(
      model == Model::efa || settings.host < max_ib_hosts,
      "a subnet has LIDs for " + std::to_string(max_ib_hosts) + " mlx5 hosts; use a lower --host");
}

std::vector<Hardware> Options::apply_to(std::vector<Hardware> devices) const {
  expect(device_count_ || !devices.empty(), "a new host needs --device efa or --device mlx5");
  const Model model = model_ ? *model_ : devices.front().model;
  check_model(model);
  const std::size_t count = device_count_.value_or(devices.size());
  expect((names_.empty() || names_.size() == count) &&
             (addresses_.empty() || addresses_.size() == count),
         "--name and --pci take one item for each of the " + std::to_string(count) + " devices");
  for (auto i = static_cast<unsigned>(devices.size()); i < count; ++i) {
    Hardware& added = devices.emplace_back(plain_device(model));
    assign(added.pci, pci_address(0, (first_devfn + i) / 256, (first_devfn + i) % 256));
  }
  devices.resize(count);
  for (std::size_t i = 0; Hardware & device : devices) {
    device.model = model;
    for (const auto& [option, values] : hardware_) {
      expect(values.size() == 1 || values.size() == count,
             std::string(option->name) + " takes one value, or one for each of the " +
                 std::to_string(count) + " devices");
      option->set(device, option->name, values[i % values.size()]);
    }
    if (!names_.empty()) {
      assign(device.name, names_[i]);
    } else if (device.name.front() == '\0') {
      assign(device.name, std::string(name_of(model)) + (device.bond_members > 0 ? "_bond_" : "_") +
                              std::to_string(i));
    }
    expect(device.roce || (device.gid_holes == 0 && device.bond_members == 0),
           "--gid-holes and --bond need --roce");
    if (!addresses_.empty()) {
      assign(device.pci, addresses_[i]);
    }
    ++i;
  }
  for (const std::string& name : absent_) {
    const auto named = std::ranges::find_if(
        devices, [&](const Hardware& device) { return name == device.name.data(); });
    expect(named != devices.end(), "--absent names '" + name + "', which the host does not have");
    named->absent_at_first = true;
  }
  return devices;
}

}  // namespace vnic
