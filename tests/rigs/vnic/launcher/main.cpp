// What tools/vnic runs once it has found the model.
#include <iostream>

#include "launcher/actions.hpp"
#include "launcher/folder.hpp"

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
  if (const auto interfaces = sysfs_of(settings) / "class/net"; exists(interfaces)) {
    setenv("VNIC_INTERFACES", interfaces.c_str(), 1);
  } else {
    unsetenv("VNIC_INTERFACES");
  }
  prepend("LD_PRELOAD", model);
  prepend("ASAN_OPTIONS", "verify_asan_link_order=0");
  execvp(options.command[0], options.command);
  const int error = errno;
  std::cerr << "vnic: cannot run " << options.command[0] << ": " << std::strerror(error) << '\n';
  return error == ENOENT ? not_found : cannot_run;
}

void print_figures(std::initializer_list<std::pair<const char*, std::uint64_t>> figures) {
  for (const auto& [name, value] : figures) {
    std::cout << ", \"" << name << "\": " << value;
  }
}

void print_paths(const RecentPaths& paths) {
  constexpr std::array sources{"resolved", "given", "manual"};
  std::cout << R"(, "paths": [)";
  const char* separator = "";
  const std::uint64_t end = paths.count;
  for (auto i = end - std::min<std::uint64_t>(end, paths.ring.size()); i < end; ++i) {
    const Path path = paths.ring[i % paths.ring.size()];
    std::cout << std::exchange(separator, ", ") << R"({"source": ")"
              << sources.at(static_cast<std::size_t>(path.source)) << R"(", "sidr": )" << path.sidr;
    print_figures({{"dlid", path.dlid}, {"slid", path.slid}, {"sl", path.sl}});
    std::cout << '}';
  }
  std::cout << ']';
}

void print_device(const DeviceState& device, Place place, const Claims& claims) {
  const Counters& counters = device.counters;
  const auto held = [&](Resource resource) {
    return claims.held_by_others(place.device, resource);
  };
  std::cout << std::boolalpha << "  \"" << device.hardware.name.data() << R"(": {"gid": ")"
            << to_text(place.gid()) << R"(", "cut": )" << device.cut << R"(, "removed": )"
            << device.removed();
  print_figures({{"sends", counters.sends},
                 {"receives", counters.receives},
                 {"reads", counters.reads},
                 {"writes", counters.writes},
                 {"bytes", counters.bytes},
                 {"rnrs", counters.rnrs},
                 {"wrong_qkeys", counters.wrong_qkeys},
                 {"events", counters.events},
                 {"qps", held(Resource::qp)},
                 {"qps_created", counters.qps_created},
                 {"late_writes", counters.late_writes},
                 {"pages", claims.pages_of_others(place.device)},
                 {"pages_registered", counters.pages_registered},
                 {"registration_us", counters.registration_ns / 1000},
                 {"registrations_at_once", counters.registrations_at_once},
                 {"relaxed_registrations", counters.relaxed_registrations},
                 {"mrs", held(Resource::mr)},
                 {"mrs_refused", counters.mrs_refused},
                 {"host_registrations", counters.registrations[0]},
                 {"peermem_registrations", counters.registrations[1]},
                 {"dma_buf_registrations", counters.registrations[2]}});
  if (device.hardware.model == Model::efa) {
    print_figures({{"reordered", counters.reordered},
                   {"ahs", held(Resource::ah)},
                   {"ahs_peak", counters.ahs_peak},
                   {"ahs_refused", counters.ahs_refused}});
  } else {
    std::cout << R"(, "port_up": )" << device.port_up();
    print_figures({{"lid", Port{place, device.hardware}.lid()},
                   {"qps_peak", counters.qps_peak},
                   {"rc_qps", held(Resource::rc_qp)},
                   {"xrc_send_qps", held(Resource::xrc_send_qp)},
                   {"xrc_recv_qps", held(Resource::xrc_recv_qp)},
                   {"srqs", held(Resource::srq)},
                   {"cqs", held(Resource::cq)},
                   {"cm_ids", held(Resource::cm_id)},
                   {"listeners", held(Resource::listener)},
                   {"doorbells", counters.doorbells},
                   {"blueflames", counters.blueflames},
                   {"inline_sends", counters.inline_sends},
                   {"scattered_to_cqe", counters.scattered_to_cqe},
                   {"cm_requests", counters.cm_requests},
                   {"sidr_requests", counters.sidr_requests},
                   {"sidr_repeats", counters.sidr_repeats},
                   {"routes_resolved", counters.routes_resolved}});
    print_paths(device.paths);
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
    case Action::stats:
      vnic::print_stats(options.settings);
      break;
    case Action::help:
      std::cout << vnic::Options::usage;
      break;
    default:
      vnic::change_target(options, vnic::existing_folder(options.settings));
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "vnic: " << error.what() << '\n';
  return vnic::own_failure;
}
