#include "rails/this_machine.hpp"

#include <algorithm>
#include <memory>
#include <mutex>
#include <set>

#include <hwloc.h>

#include "base/file.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "rails/machine_xml.hpp"

namespace railyard::topo {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t max_stacked_devices = 256;

/// Returns the machine as hwloc's XML, or nothing if hwloc fails.
std::string export_this_machine() {
  // hwloc uses libudev, whose globals are not safe to share between threads.
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  hwloc_topology_t topology = nullptr;
  if (::hwloc_topology_init(&topology) != 0) {
    return {};
  }
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(topology,
                                                                          ::hwloc_topology_destroy);
  // sysfs has all that is needed. x86 would move this thread to every CPU in turn, and the others
  // wake GPU drivers. A component that is not installed is refused, which is as good.
  for (const char* name : {"x86", "pci", "opencl", "cuda", "nvml", "rsmi", "levelzero", "gl"}) {
    ::hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, name);
  }
  // A NIC's node matters even where a cgroup keeps this process off it.
  ::hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  ::hwloc_topology_set_cache_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
  ::hwloc_topology_set_type_filter(topology, HWLOC_OBJ_CORE, HWLOC_TYPE_FILTER_KEEP_NONE);
  ::hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  char* buffer = nullptr;
  int size = 0;
  if (::hwloc_topology_load(topology) != 0 ||
      ::hwloc_topology_export_xmlbuffer(topology, &buffer, &size, 0) != 0) {
    return {};
  }
  const auto release = [&](char* text) { ::hwloc_free_xmlbuffer(topology, text); };
  return std::unique_ptr<char, decltype(release)>(buffer, release).get();
}

/// Finds the last PCI function in the device's path, since virtio and USB put levels of their own
/// below it.
std::optional<PciAddress> pci_function_above(const fs::path& device) {
  std::error_code absent;
  std::optional<PciAddress> last;
  for (const fs::path& step : fs::canonical(device / "device", absent)) {
    if (const auto address = PciAddress::parse(step.native())) {
      last = address;
    }
  }
  return last;
}

std::vector<std::string> interfaces_below(const fs::path& device) {
  std::vector<std::string> names;
  if (const auto parent = read_small_file(device / "parent", 4 * kib)) {  // software RDMA
    names.emplace_back(trim(std::string_view(*parent).substr(0, parent->find('\n'))));
  }
  constexpr std::string_view prefix = "lower_";
  std::error_code error;
  for (fs::directory_iterator entry(device, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (const std::string name = entry->path().filename(); name.starts_with(prefix)) {
      names.push_back(name.substr(prefix.size()));
    }
  }
  return names;
}

}  // namespace

Machine read_this_machine() {
  // Even this machine is read by way of XML, so that it and its exported file cannot give different
  // answers.
  auto machine = parse_machine_xml(export_this_machine());
  if (machine) {
    return std::move(*machine);
  }
  log(LogLevel::warning, "cannot learn this machine's topology, so all NICs count as equally near");
  Machine unknown;
  unknown.parts.emplace_back();
  return unknown;
}

std::vector<PciAddress> pci_functions_of(std::string_view device, const fs::path& sysfs) {
  if (device.empty() || device.find('/') != std::string_view::npos) {
    return {};
  }
  std::set<PciAddress> functions;
  std::vector<fs::path> stack = {sysfs / "class/infiniband" / device, sysfs / "class/net" / device};
  for (std::size_t next = 0; next < std::min(stack.size(), max_stacked_devices); ++next) {
    if (const auto address = pci_function_above(stack[next])) {
      functions.insert(*address);
      continue;
    }
    for (const std::string& name : interfaces_below(stack[next])) {
      stack.push_back(sysfs / "class/net" / name);
    }
  }
  return {functions.begin(), functions.end()};
}

}  // namespace railyard::topo
