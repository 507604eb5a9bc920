#include <algorithm>
#include <climits>
#include <memory>

#include <fmt/core.h>
#include <hwloc.h>

#include "base/units.hpp"
#include "common/json.hpp"
#include "doctor/gather.hpp"

namespace railyard::doctor {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, void (*)(hwloc_bitmap_t)>;

/// Of a list such as `0-23,48-71`.
Bitmap cpus_in(const std::string& list) {
  Bitmap cpus(::hwloc_bitmap_alloc(), ::hwloc_bitmap_free);
  ::hwloc_bitmap_list_sscanf(cpus.get(), list.c_str());
  return cpus;
}

unsigned core_of(unsigned cpu) {
  const auto threads =
      fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
  const int first = ::hwloc_bitmap_first(cpus_in(text_in(threads)).get());
  return first < 0 ? cpu : static_cast<unsigned>(first);
}

/// Unknown if they span several.
int numa_node_with(const std::vector<unsigned>& cpus, const std::map<int, std::string>& nodes) {
  for (const auto& [node, list] : nodes) {
    const Bitmap members = cpus_in(list);
    const auto is_member = [&](unsigned cpu) { return ::hwloc_bitmap_isset(members.get(), cpu); };
    if (std::ranges::all_of(cpus, is_member)) {
      return node;
    }
  }
  return unknown_numa_node;
}

int numa_node_in(const apps::Json& item) {
  const auto node = parse_number(item["numa"].text(), 0, INT_MAX);
  return node ? static_cast<int>(*node) : unknown_numa_node;
}

void read_numa_nodes(const topo::Machine& machine, unsigned numa_range, Layout& layout) {
  for (const topo::PartId id : machine.numa_nodes) {
    const topo::Part& node = machine.parts[id];
    if (!node.cpus.value_or("").empty()) {
      layout.cpus_by_numa_node[node.number] = *node.cpus;
    }
    for (const topo::PartId other_id : machine.numa_nodes) {
      const int other = machine.parts[other_id].number;
      if (other != node.number && machine.numa_distance(node.number, other) <= numa_range) {
        layout.near_numa_nodes.emplace_back(node.number, other);
      }
    }
  }
}

}  // namespace

Layout gather_layout(std::string_view status, const Topology& topology, unsigned numa_range) {
  const apps::Json node = apps::Json::parse(status).value_or(apps::Json::object({}));
  Layout layout{.on_huge_pages = node["huge_pages"].text() == "true"};
  read_numa_nodes(topology.machine(), numa_range, layout);
  for (const apps::Json& worker : node["workers"].items()) {
    WorkerPlace place;
    for (const apps::Json& number : worker["cpus"].items()) {
      const unsigned cpu = place.cpus.emplace_back(static_cast<unsigned>(number.number()));
      if (!layout.cores.contains(cpu)) {
        layout.cores[cpu] = core_of(cpu);
      }
    }
    // A topology file need not say where the CPUs are.
    place.numa_node = layout.cpus_by_numa_node.empty()
                          ? numa_node_in(worker)
                          : numa_node_with(place.cpus, layout.cpus_by_numa_node);
    layout.workers.push_back(std::move(place));
  }
  for (const apps::Json& rail : node["rails"].items()) {
    const std::string driver = rail["driver"].text();
    if (rail["state"].text() != "down") {
      layout.rails.push_back(
          {rail["device"].text(), driver == "ib" || driver == "efa", numa_node_in(rail)});
    }
  }
  return layout;
}

}  // namespace railyard::doctor
