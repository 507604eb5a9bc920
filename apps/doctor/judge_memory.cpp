// EAL's memory, huge pages, and the locked-memory limit.

#include <algorithm>

#include <fmt/core.h>

#include "base/text.hpp"
#include "base/units.hpp"
#include "doctor/chosen_ports.hpp"
#include "doctor/judge.hpp"
#include "pmd/rail.hpp"

namespace railyard::doctor {
namespace {

// With the default settings: its pool of operations, and its rings.
constexpr std::size_t memory_per_worker = 18 * mib;
// The packets of a DPDK port, for each worker, if they fit the smallest buffer and if they do not.
constexpr std::size_t memory_per_port = 11 * mib;
constexpr std::size_t memory_per_jumbo_port = 47 * mib;
// As the drivers size their receive queues.
constexpr unsigned spare_receives = 64;
constexpr unsigned most_efa_receives = 576;

std::size_t worker_count(const Facts& facts) {
  return facts.layout.workers.empty() ? facts.requirements.workers : facts.layout.workers.size();
}

/// The most buffers that the workers pin, once each has been busy on every RDMA rail.
std::size_t rdma_buffers(const Facts& facts) {
  const unsigned receives = facts.requirements.receive_credits + spare_receives;
  std::size_t buffers = 0;
  for (const ChosenPort& chosen : chosen_ports(facts)) {
    if (chosen.usable()) {
      buffers +=
          facts.requirements.send_credits +
          (chosen.port.layer == LinkLayer::efa ? std::min(receives, most_efa_receives) : receives);
    }
  }
  return worker_count(facts) * buffers * pmd::standard_frame_size;
}

std::size_t packet_buffers(const Facts& facts) {
  std::size_t bytes = 0;
  for (const RailSpec& spec : facts.requirements.nets) {
    if (spec.net.traits().on_eal_port) {
      const bool is_jumbo = spec.number("mtu", 0, 0, UINT16_MAX).value_or(0) > 2000;
      bytes += is_jumbo ? memory_per_jumbo_port : memory_per_port;
    }
  }
  return worker_count(facts) * bytes;
}

std::size_t huge_pages_needed(const Facts& facts) {
  return worker_count(facts) * memory_per_worker + rdma_buffers(facts) + packet_buffers(facts);
}

std::size_t available_in(std::span<const HugePool> pools) {
  std::size_t bytes = 0;
  for (const HugePool& pool : pools) {
    bytes += pool.available * pool.page_size;
  }
  return bytes;
}

/// For EAL's own tables, and what its allocator wastes.
std::size_t with_headroom(std::size_t need) { return round_up(need + need / 4, 64 * mib); }

/// The command that adds `bytes` and some headroom to a pool, on any NUMA node or on one.
std::string reserve(const HugePool& pool, std::size_t bytes, std::optional<int> node = {}) {
  std::size_t pages = (with_headroom(bytes) + pool.page_size - 1) / pool.page_size;
  std::string folder = "/sys/kernel/mm";
  if (node) {
    pages += pool.total_by_numa_node.contains(*node) ? pool.total_by_numa_node.at(*node) : 0;
    folder = fmt::format("/sys/devices/system/node/node{}", *node);
  } else {
    pages += pool.total;
  }
  return pool.is_default && !node
             ? fmt::format("`sudo sysctl vm.nr_hugepages={}`", pages)
             : fmt::format("`echo {} | sudo tee {}/hugepages/hugepages-{}kB/nr_hugepages`", pages,
                           folder, pool.page_size / kib);
}

/// Leaves in `pools` those that EAL can take pages from, and says why if that is none.
std::optional<Finding> keep_mounted(std::vector<HugePool>& pools, const Facts& facts) {
  const std::vector<HugeMount>& mounts = facts.memory.mounts;
  const HugePool best = std::ranges::max(
      pools, {}, [](const HugePool& pool) { return pool.available * pool.page_size; });
  // EAL takes the first mount of each size, whatever its permissions.
  const auto mount_of = [&](const HugePool& pool) {
    return std::ranges::find(mounts, pool.page_size, &HugeMount::page_size);
  };
  std::erase_if(pools, [&](const HugePool& pool) {
    return mount_of(pool) == mounts.end() || !mount_of(pool)->writable;
  });
  if (available_in(pools) != 0) {
    return std::nullopt;
  }
  if (const auto mount = mount_of(best); mount != mounts.end()) {
    return Finding{Verdict::failure,
                   fmt::format("this user cannot write to {}", quote(mount->path)),
                   "add the EAL argument `--in-memory`, which needs no mount; or give `--huge-dir` "
                   "a hugetlbfs that the user owns"};
  }
  const std::string& folder = facts.requirements.eal.huge_dir;
  return Finding{
      Verdict::failure,
      fmt::format("no hugetlbfs with pages of {} is mounted{}", format_size(best.page_size),
                  folder.empty() ? "" : " at " + quote(folder)),
      fmt::format("add the EAL argument `--in-memory`, or `sudo mount -t hugetlbfs -o "
                  "pagesize={}M none {}`",
                  best.page_size / mib, folder.empty() ? "/dev/hugepages" : "FOLDER")};
}

void judge_numa_nodes(std::span<const HugePool> pools, const Facts& facts, Findings& findings) {
  const auto free_on = [&](int node) {
    std::size_t bytes = 0;
    for (const HugePool& pool : pools) {
      const auto pages = pool.free_by_numa_node.find(node);
      bytes += pages == pool.free_by_numa_node.end() ? 0 : pages->second * pool.page_size;
    }
    return bytes;
  };
  const auto complain_if_short = [&](Verdict verdict, int node, std::size_t need,
                                     std::string_view why) {
    if (free_on(node) < need) {
      findings.add({verdict,
                    fmt::format("NUMA node {} has {} free, and {} {}", node,
                                format_size(free_on(node)), why, format_size(need)),
                    reserve(pools.front(), need - free_on(node), node)});
    }
  };
  for (int node = 0; const std::size_t bytes : facts.requirements.eal.bytes_by_numa_node) {
    complain_if_short(Verdict::failure, node++, bytes, "--socket-mem asks for");
  }
  if (pools.front().free_by_numa_node.size() < 2) {
    return;
  }
  std::map<int, std::size_t> needs;
  for (const WorkerPlace& worker : facts.layout.workers) {
    needs[worker.numa_node] += huge_pages_needed(facts) / worker_count(facts);
  }
  needs.erase(unknown_numa_node);
  for (const auto& [node, need] : needs) {
    complain_if_short(Verdict::warning, node, need, "its workers use far memory unless it has");
  }
}

}  // namespace

Findings check_eal_memory(const Facts& facts) {
  const EalMemory& eal = facts.requirements.eal;
  if (!facts.layout.running_node.empty()) {
    return not_applicable("a running node's is not known");
  }
  if (eal.huge_pages) {
    return not_applicable("it comes from huge pages");
  }
  const std::size_t need = packet_buffers(facts);
  if (need == 0) {
    return fine("it follows the workers and rails");
  }
  const std::string summary = fmt::format("{}, of which the DPDK ports need about {}",
                                          format_size(eal.bytes), format_size(need));
  if (need <= eal.bytes) {
    return fine(summary);
  }
  return Finding{
      Verdict::failure, summary,
      fmt::format("give the EAL argument `-m {}`, or leave -m out", with_headroom(need) / mib)};
}

Findings check_huge_pages(const Facts& facts) {
  const EalMemory& eal = facts.requirements.eal;
  std::vector<HugePool> pools = facts.memory.pools;
  const auto supply = [&pools] { return format_size(available_in(pools)) + " free"; };
  if (facts.layout.on_huge_pages) {
    return fine(fmt::format("node {} uses them; {}", quote(facts.layout.running_node), supply()));
  }
  if (!eal.huge_pages) {
    return not_applicable(available_in(pools) == 0 ? "not asked for"
                                                   : "not asked for; " + supply());
  }
  if (pools.empty()) {
    return Finding{Verdict::failure, "this kernel has none", "add the EAL argument `--no-huge`"};
  }
  if (const auto unmounted =
          eal.needs_mount && available_in(pools) != 0 ? keep_mounted(pools, facts) : std::nullopt) {
    return *unmounted;
  }
  const std::size_t need = std::max(eal.bytes, huge_pages_needed(facts));
  if (available_in(pools) < need) {
    const bool none = std::ranges::all_of(pools, [](auto& pool) { return pool.total == 0; });
    return Finding{Verdict::failure,
                   fmt::format("{}, and the node needs about {}",
                               none ? "none are reserved" : supply(), format_size(need)),
                   reserve(pools.front(), need - available_in(pools)) +
                       "; or add the EAL argument `--no-huge`"};
  }
  Findings findings;
  judge_numa_nodes(pools, facts, findings);
  return findings.or_else(
      fine(fmt::format("{}, and the node needs about {}", supply(), format_size(need))));
}

Findings check_locked_memory(const Facts& facts) {
  if (!wants_rdma(facts.requirements) || facts.rdma.devices.empty()) {
    return without_rdma(facts, "");
  }
  if (!facts.memory.lock_limit) {
    return fine("unlimited");
  }
  const std::size_t limit = *facts.memory.lock_limit;
  const std::size_t need = rdma_buffers(facts);
  const std::string fix =
      "`ulimit -l unlimited`, which needs `* - memlock unlimited` in /etc/security/limits.conf; "
      "systemd: `LimitMEMLOCK=infinity`; Docker: `--ulimit  memlock=-1`";
  if (limit < need) {
    return Finding{Verdict::failure,
                   fmt::format("the limit is {}, and the workers' buffers can pin {}",
                               format_size(limit), format_size(need)),
                   fix};
  }
  return Finding{
      Verdict::warning,
      fmt::format("the limit is {}, which leaves {} for regions, each pinned once per rail",
                  format_size(limit), format_size(limit - need)),
      fix};
}

}  // namespace railyard::doctor
