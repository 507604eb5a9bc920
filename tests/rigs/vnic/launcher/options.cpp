#include "launcher/options.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>

namespace vnic {
namespace {

constexpr unsigned first_devfn = 79;
constexpr std::array<std::string_view, 4> missing_features{"--no-ip", "--no-xrc", "--no-blueflame",
                                                           "--no-thread-domains"};
constexpr auto device_actions = std::to_array<std::pair<std::string_view, Options::Action>>({
    {"--cut", Options::Action::cut},
    {"--restore", Options::Action::restore},
    {"--port-down", Options::Action::port_down},
    {"--port-up", Options::Action::port_up},
    {"--remove", Options::Action::remove},
});

void expect(bool condition, const std::string& complaint) {
  if (!condition) {
    throw std::invalid_argument(complaint);
  }
}

template <class T>
T number_in(std::string_view option, std::string_view text, T least, T most) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  expect(error == std::errc() && end == text.end() && value >= least && value <= most,
         std::string(option) + " takes a number from " + std::to_string(least) + " to " +
             std::to_string(most) + ", not '" + std::string(text) + "'");
  return value;
}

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
       tools/vnic --fabric DIR --host N --cut DEVICE | --restore DEVICE | --stats
       tools/vnic --fabric DIR --host N --port-down DEVICE | --port-up DEVICE | --remove DEVICE

Runs a command on a simulated host, whose RDMA devices reach those of the other hosts in DIR.

The host's hardware, fixed by the first command that runs on it:
  --device efa|mlx5[:COUNT]     one device, or up to 256 of efa or 8 of mlx5
  --max-mr N                    registrations for each device (65536)
  --name NAME,...               one for each device (efa_0, efa_1, ...)
  --pci [DOMAIN:]BUS:DEV.FN,... one for each device (00:09.7, 00:0a.0, ...)
Of efa:
  --generation send|read|write  the most that the devices can do (write)
  --max-ah N                    address handles for each device (4096)
  --ignore-qkeys                serve packets whatever their qkey
Of mlx5:
  --max-qp N                    queue pairs for each device (4096)
  --no-ip, --no-xrc, --no-blueflame, --no-thread-domains
For this command and its children:
  --seed N                      seeds the reordering (1)
  --in-order                    turns it off
  --timeout MS                  how long work waits for a device that is cut (500)
  --cm-loss PERCENT             how many of its rdma_cm messages are lost (0)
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
    } else if (std::ranges::count(missing_features, option) == 0 && option != "--ignore-qkeys") {
      set(option, i + 1 < count ? words[i + 1] : "");
      ++i;
    }
  }
  expect(given_.contains("--fabric") && given_.contains("--host"),
         "--fabric DIR and --host N are required; see --help");
  expect((action == Action::run) == (command != nullptr && *command != nullptr),
         "give either a command after --, or an action such as --cut or --stats");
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
  } else if (option == "--max-qp") {
    max_qp_ = number_in(option, value, 1U, most_qps);
  } else if (option == "--generation") {
    const auto* found = std::ranges::find(generation_names, value);
    expect(found != generation_names.end(),
           "there is no generation '" + value + "'; use send, read or write");
    generation_ = static_cast<Generation>(found - generation_names.begin());
  } else if (option == "--max-ah") {
    max_ah_ = number_in(option, value, 1U, most_ahs);
  } else if (option == "--max-mr") {
    max_mr_ = number_in(option, value, 1U, most_mrs);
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
  const auto refuse = [&](std::string_view option) {
    expect(!given_.contains(option), std::string(option) + " is not an option of " +
                                         std::string(name_of(model)) + "; see --help");
  };
  if (model == Model::efa) {
    refuse("--max-qp");
    std::ranges::for_each(missing_features, refuse);
  } else {
    refuse("--generation");
    refuse("--max-ah");
    refuse("--ignore-qkeys");
    expect(settings.host < max_ib_hosts, "a subnet has LIDs for " + std::to_string(max_ib_hosts) +
                                             " mlx5 hosts; use a lower --host");
  }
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
    Hardware& added = devices.emplace_back();
    assign(added.name, std::string(name_of(model)) + "_" + std::to_string(i));
    assign(added.pci, pci_address(0, (first_devfn + i) / 256, (first_devfn + i) % 256));
  }
  devices.resize(count);
  for (std::size_t i = 0; Hardware & device : devices) {
    device.model = model;
    device.max_qp = max_qp_.value_or(device.max_qp);
    device.checks_qkeys &= !given_.contains("--ignore-qkeys");
    device.ip &= !given_.contains("--no-ip");
    device.xrc &= !given_.contains("--no-xrc");
    device.blueflame &= !given_.contains("--no-blueflame");
    device.thread_domains &= !given_.contains("--no-thread-domains");
    device.generation = generation_.value_or(device.generation);
    device.max_ah = max_ah_.value_or(device.max_ah);
    device.max_mr = max_mr_.value_or(device.max_mr);
    if (!names_.empty()) {
      assign(device.name, names_[i]);
    }
    if (!addresses_.empty()) {
      assign(device.pci, addresses_[i]);
    }
    ++i;
  }
  return devices;
}

}  // namespace vnic
