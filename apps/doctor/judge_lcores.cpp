#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "base/text.hpp"
#include "doctor/judge.hpp"

namespace railyard::doctor {
namespace {

std::string worker_name(std::size_t index) { return fmt::format("worker {}", index); }

void find_shared_cores(const Layout& layout, Findings& findings) {
  std::map<unsigned, std::set<unsigned>> cpus_by_core;
  std::map<unsigned, unsigned> workers_by_cpu;
  const auto core_of = [&](unsigned cpu) {
    return layout.cores.contains(cpu) ? layout.cores.at(cpu) : cpu;
  };
  for (const WorkerPlace& worker : layout.workers) {
    if (worker.cpus.size() == 1) {
      ++workers_by_cpu[worker.cpus.front()];
      cpus_by_core[core_of(worker.cpus.front())].insert(worker.cpus.front());
    }
  }
  for (std::size_t index = 0; index < layout.workers.size(); ++index) {
    const std::vector<unsigned>& cpus = layout.workers[index].cpus;
    if (cpus.size() != 1) {
      findings.add(worker_name(index),
                   {Verdict::warning, "not pinned to one CPU, so it may wait for other threads",
                    "use no more workers than there are free CPUs, or give each one with `-l`"});
    } else if (workers_by_cpu[cpus.front()] > 1) {
      findings.add(worker_name(index),
                   {Verdict::warning, fmt::format("take turns on CPU {}", cpus.front()),
                    "give each lcore a CPU of its own with `-l`, or use fewer"});
    } else if (cpus_by_core[core_of(cpus.front())].size() > 1) {
      findings.add(worker_name(index),
                   {Verdict::warning, "share a core with another worker, as hyperthreads",
                    "use one CPU of each core that `lscpu -e=CPU,CORE,NODE` shows"});
    }
  }
}

/// Those that carry the traffic, and whose place is known.
std::vector<RailPlace> rails_that_count(const Layout& layout) {
  const bool has_rdma = std::ranges::any_of(layout.rails, &RailPlace::rdma);
  std::vector<RailPlace> rails = layout.rails;
  std::erase_if(rails, [&](const RailPlace& rail) {
    return rail.numa_node == unknown_numa_node || (has_rdma && !rail.rdma);
  });
  return rails;
}

void find_far_workers(const Layout& layout, Findings& findings) {
  const std::vector<RailPlace> rails = rails_that_count(layout);
  if (rails.empty()) {
    return;
  }
  const RailPlace& first = rails.front();
  const auto cpus = layout.cpus_by_numa_node.find(first.numa_node);
  const std::string fix =
      fmt::format("move it to NUMA node {}, beside {}, with `-l`{}", first.numa_node, first.device,
                  cpus == layout.cpus_by_numa_node.end() ? "" : " and CPUs of " + cpus->second);
  for (std::size_t index = 0; index < layout.workers.size(); ++index) {
    const int node = layout.workers[index].numa_node;
    const auto is_near = [&](const RailPlace& rail) {
      return rail.numa_node == node ||
             std::ranges::count(layout.near_numa_nodes, std::pair(node, rail.numa_node)) != 0;
    };
    if (node != unknown_numa_node && std::ranges::none_of(rails, is_near)) {
      findings.add(
          worker_name(index),
          {Verdict::warning, fmt::format("on NUMA node {}, far from every NIC", node), fix});
    }
  }
}

}  // namespace

Findings check_lcores(const Facts& facts) {
  const Layout& layout = facts.layout;
  if (layout.workers.empty()) {
    return not_applicable("EAL did not start");
  }
  Findings findings;
  find_shared_cores(layout, findings);
  find_far_workers(layout, findings);
  std::vector<std::string> cpus;
  cpus.reserve(layout.workers.size());
  for (const WorkerPlace& worker : layout.workers) {
    cpus.push_back(worker.cpus.empty() ? "" : std::to_string(worker.cpus.front()));
  }
  const std::string owner =
      layout.running_node.empty() ? "" : " of node " + quote(layout.running_node);
  return findings.or_else(
      fine(fmt::format("{}{}, on CPU {}", counted(cpus.size(), "worker"), owner, some_of(cpus))));
}

}  // namespace railyard::doctor
