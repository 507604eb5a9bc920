#include "lcore/lcore.hpp"

#include <fcntl.h>

#include <algorithm>
#include <memory>
#include <tuple>

#include <hwloc.h>
#include <rte_launch.h>
#include <rte_lcore.h>

#include "base/fork.hpp"
#include "lcore/eal.hpp"
#include "lcore/thread.hpp"

namespace railyard {
namespace {

/// A lock on one byte of /dev/null: every user and namespace can see it, and it ends with the
/// process. The offset spells "Rail", to stay clear of anyone with the same idea.
Fd claim_cpu(unsigned cpu) {
  constexpr off_t first_byte = off_t{0x5261696c} << 16U;
  Fd file = closed_on_fork(::open("/dev/null", O_WRONLY | O_CLOEXEC));
  struct flock byte{
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = first_byte + cpu, .l_len = 1, .l_pid = 0};
  return file && ::fcntl(file.get(), F_OFD_SETLK, &byte) == 0 ? std::move(file) : Fd();
}

struct Cpu {
  unsigned number = 0;
  unsigned rank_in_core = 0;
  int numa_node = 0;
};

/// Whole cores before their second threads, and CPU 0, which the system favours, last among them.
std::vector<Cpu> allowed_cpus_in_order() {
  hwloc_topology_t topology = nullptr;
  ::hwloc_topology_init(&topology);
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(topology,
                                                                          ::hwloc_topology_destroy);
  const bool known =
      topology != nullptr &&
      ::hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING) == 0 &&
      ::hwloc_topology_load(topology) == 0;
  std::vector<Cpu> cpus;
  for (const unsigned number : library_cpus().list()) {
    const hwloc_obj* const unit =
        known ? ::hwloc_get_pu_obj_by_os_index(topology, number) : nullptr;
    cpus.push_back(unit == nullptr ? Cpu{number}
                                   : Cpu{number, unit->sibling_rank,
                                         std::max(::hwloc_bitmap_first(unit->nodeset), 0)});
  }
  std::ranges::sort(cpus, {}, [](const Cpu& cpu) {
    return std::tuple(cpu.rank_in_core, cpu.number == 0, cpu.number);
  });
  return cpus;
}

}  // namespace

std::vector<Lcore> eal_lcores() {
  std::vector<Lcore> lcores;
  for (unsigned id = 0; id < RTE_MAX_LCORE; ++id) {
    if (rte_lcore_is_enabled(id) == 0) {
      continue;
    }
    Lcore& lcore = lcores.emplace_back();
    lcore.cpus = CpuSet(rte_lcore_cpuset(id));
    lcore.numa_node = std::max(static_cast<int>(rte_lcore_to_socket_id(id)), 0);
    if (id != rte_get_main_lcore()) {
      lcore.eal_id = id;
    }
    if (const auto cpus = lcore.cpus.list(); cpus.size() == 1) {
      lcore.claim = claim_cpu(cpus.front());
    }
  }
  return lcores;
}

std::vector<Lcore> free_lcores(unsigned count) {
  std::vector<Lcore> lcores;
  const std::vector<Cpu> cpus = allowed_cpus_in_order();
  for (const Cpu& cpu : cpus) {
    if (Fd claim = lcores.size() < count ? claim_cpu(cpu.number) : Fd()) {
      lcores.push_back({CpuSet::only(cpu.number), cpu.numa_node, {}, std::move(claim)});
    }
  }
  while (lcores.size() < count) {
    lcores.push_back({library_cpus(), cpus.at(lcores.size() % cpus.size()).numa_node});
  }
  return lcores;
}

Result<std::unique_ptr<LcoreThread>> LcoreThread::start(const Lcore& lcore, std::string name,
                                                        Function<void()> body) {
  auto self = std::make_unique<LcoreThread>(std::move(body));
  self->running_ = true;
  if (lcore.eal_id && rte_eal_remote_launch(run_on_eal_thread, self.get(), *lcore.eal_id) == 0) {
    self->eal_id_ = lcore.eal_id;
    return self;
  }
  auto thread = start_thread(std::move(name), lcore.cpus, [&body = self->body_] {
    // An lcore id, for handlers that use DPDK themselves.
    rte_thread_register();
    body();
    rte_thread_unregister();
  });
  if (!thread) {
    return thread.error();
  }
  self->thread_ = std::move(*thread);
  return self;
}

int LcoreThread::run_on_eal_thread(void* self) {
  auto& thread = *static_cast<LcoreThread*>(self);
  if (thread.running_) {
    thread.body_();
    thread.running_ = false;
  }
  return 0;
}

LcoreThread::~LcoreThread() {
  if (eal_id_) {
    while (running_) {
      std::this_thread::yield();
    }
    rte_eal_wait_lcore(*eal_id_);
  }
}

}  // namespace railyard
