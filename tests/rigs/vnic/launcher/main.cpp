// What tools/vnic runs once it has found the model.
#include <iostream>

#include "launcher/folder.hpp"
#include "launcher/options.hpp"

namespace vnic {
namespace {

// As env and timeout have them, so that they differ from what the command returns.
constexpr int own_failure = 125;
constexpr int cannot_run = 126;
constexpr int not_found = 127;

std::filesystem::path existing_folder(const Settings& settings) {
  auto folder = Host::folder(settings.fabric, settings.host);
  if (!exists(folder)) {
    throw std::runtime_error("there is no host " + std::to_string(settings.host) + " in " +
                             settings.fabric.string() + "; run a command on it first");
  }
  return folder;
}

void prepend(const char* variable, const std::string& item) {
  const char* rest = std::getenv(variable);
  setenv(variable, (rest && *rest != '\0' ? item + ":" + rest : item).c_str(), 1);
}

int run(const Options& options) {
  const Settings& settings = options.settings;
  const char* model = std::getenv("VNIC_MODEL");
  if (!model || std::strpbrk(model, ": ")) {
    throw std::runtime_error("VNIC_MODEL must name the model, by a path without spaces or colons");
  }
  if (!exists(Host::folder(settings.fabric, settings.host))) {
    create_host(settings, options.apply_to({}));
  }
  const Host host(existing_folder(settings));
  std::vector<Hardware> present;
  for (const DeviceState& device : host.devices()) {
    present.push_back(device.hardware);
  }
  if (options.apply_to(present) != present) {
    throw std::runtime_error("host " + std::to_string(settings.host) +
                             " exists with other hardware; use another --host or --fabric");
  }
  settings.to_environment();
  setenv("SYSFS_PATH", sysfs_of(settings).c_str(), 1);
  prepend("LD_PRELOAD", model);
  prepend("ASAN_OPTIONS", "verify_asan_link_order=0");
  execvp(options.command[0], options.command);
  const int error = errno;
  std::cerr << "vnic: cannot run " << options.command[0] << ": " << std::strerror(error) << '\n';
  return error == ENOENT ? not_found : cannot_run;
}

void set_cut(const Options& options) {
  const Host host(existing_folder(options.settings));
  std::string names;
  for (DeviceState& device : host.devices()) {
    if (device.hardware.name.data() == options.target) {
      device.cut = options.action == Options::Action::cut;
      return;
    }
    names += std::string(" ") + device.hardware.name.data();
  }
  throw std::runtime_error("the host has no device '" + options.target + "'; it has" + names);
}

void print_device(const DeviceState& device, Place place, const Claims& claims) {
  const Counters& counters = device.counters;
  std::cout << "  \"" << device.hardware.name.data() << R"(": {"gid": ")" << to_text(place.gid())
            << R"(", "cut": )" << (device.cut ? "true" : "false");
  const std::initializer_list<std::pair<const char*, std::uint64_t>> figures{
      {"sends", counters.sends},
      {"receives", counters.receives},
      {"reads", counters.reads},
      {"writes", counters.writes},
      {"bytes", counters.bytes},
      {"rnrs", counters.rnrs},
      {"reordered", counters.reordered},
      {"wrong_qkeys", counters.wrong_qkeys},
      {"events", counters.events},
      {"qps", claims.held_by_others(place.device, Resource::qp)},
      {"ahs", claims.held_by_others(place.device, Resource::ah)},
      {"ahs_peak", counters.ahs_peak},
      {"ahs_refused", counters.ahs_refused},
      {"mrs", claims.held_by_others(place.device, Resource::mr)},
      {"mrs_refused", counters.mrs_refused}};
  for (const auto& [name, value] : figures) {
    std::cout << ", \"" << name << "\": " << value;
  }
  std::cout << R"(, "errors": {)";
  const char* separator = "";
  for (std::size_t code = 0; code < counters.errors.size(); ++code) {
    if (const std::uint64_t count = counters.errors.at(code); count > 0) {
      std::cout << std::exchange(separator, ", ") << '"' << code << "\": " << count;
    }
  }
  std::cout << "}}";
}

void print_stats(const Settings& settings) {
  const Host host(existing_folder(settings));
  const Claims claims(existing_folder(settings));
  for (std::uint16_t i = 0; const DeviceState& device : host.devices()) {
    std::cout << (i == 0 ? "{\n" : ",\n");
    print_device(device, {settings.host, i++}, claims);
  }
  std::cout << "\n}\n";
}

}  // namespace
}  // namespace vnic

int main(int count, char** words) try {
  using Action = vnic::Options::Action;
  const vnic::Options options(count, words);
  switch (options.action) {
    case Action::run:
      return vnic::run(options);
    case Action::cut:
    case Action::restore:
      vnic::set_cut(options);
      break;
    case Action::stats:
      vnic::print_stats(options.settings);
      break;
    case Action::help:
      std::cout << vnic::Options::usage;
      break;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "vnic: " << error.what() << '\n';
  return vnic::own_failure;
}
