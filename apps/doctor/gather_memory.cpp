#include <fcntl.h>
#include <linux/magic.h>
#include <mntent.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/file.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "doctor/gather.hpp"

namespace railyard::doctor {
namespace {

/// By trying, since CAP_IPC_LOCK shows in a user namespace too, and counts for nothing there. No
/// page is touched.
bool can_lock(std::size_t size) {
  void* const range =
      ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) {
    return false;
  }
  const bool locked = ::syscall(SYS_mlock2, range, size, MLOCK_ONFAULT) == 0;
  ::munmap(range, size);
  return locked;
}

std::optional<std::size_t> lock_limit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY || can_lock(limit.rlim_cur + mib)) {
    return std::nullopt;
  }
  return limit.rlim_cur;
}

std::size_t default_huge_page_size() {
  const std::string info = read_small_file("/proc/meminfo", 64 * kib).value_or("");
  std::size_t size = 0;
  for (const std::string_view line : split(info, '\n')) {
    if (std::sscanf(std::string(line).c_str(), "Hugepagesize: %12zu", &size) == 1) {
      break;
    }
  }
  return size * kib;
}

HugePool read_pool(const std::filesystem::path& folder, std::size_t page_size) {
  const auto less = [&](const char* count, const char* taken) {
    const std::size_t all = number_in(folder / count);
    return all - std::min(all, number_in(folder / taken));
  };
  HugePool pool{.page_size = page_size,
                .is_default = page_size == default_huge_page_size(),
                .total = number_in(folder / "nr_hugepages"),
                .available = less("free_hugepages", "resv_hugepages") +
                             less("nr_overcommit_hugepages", "surplus_hugepages")};
  const std::filesystem::path nodes = "/sys/devices/system/node";
  for (const std::string& name : names_in(nodes)) {
    if (int node = 0; std::sscanf(name.c_str(), "node%9d", &node) == 1) {
      const auto share = nodes / name / "hugepages" / folder.filename();
      pool.total_by_numa_node[node] = number_in(share / "nr_hugepages");
      pool.free_by_numa_node[node] = number_in(share / "free_hugepages");
    }
  }
  return pool;
}

std::vector<HugePool> read_pools() {
  const std::filesystem::path folder = "/sys/kernel/mm/hugepages";
  std::vector<HugePool> pools;
  for (const std::string& name : names_in(folder)) {
    if (std::size_t size = 0; std::sscanf(name.c_str(), "hugepages-%12zukB", &size) == 1) {
      pools.push_back(read_pool(folder / name, size * kib));
    }
  }
  std::ranges::sort(
      pools, {}, [](const HugePool& pool) { return std::pair(!pool.is_default, pool.page_size); });
  return pools;
}

std::vector<std::string> hugetlbfs_mount_points() {
  std::vector<std::string> paths;
  const std::unique_ptr<FILE, int (*)(FILE*)> table(::setmntent("/proc/mounts", "re"), ::endmntent);
  while (const mntent* const entry = table ? ::getmntent(table.get()) : nullptr) {
    if (std::string_view(entry->mnt_type) == "hugetlbfs") {
      paths.emplace_back(entry->mnt_dir);
    }
  }
  return paths;
}

}  // namespace

MemoryFacts gather_memory(const EalMemory& eal) {
  MemoryFacts facts{.lock_limit = lock_limit(), .pools = read_pools()};
  for (const std::string& path :
       eal.huge_dir.empty() ? hugetlbfs_mount_points() : std::vector{eal.huge_dir}) {
    struct statfs system{};
    if (::statfs(path.c_str(), &system) == 0 && system.f_type == HUGETLBFS_MAGIC) {
      facts.mounts.push_back({path, static_cast<std::size_t>(system.f_bsize),
                              ::faccessat(AT_FDCWD, path.c_str(), W_OK | X_OK, AT_EACCESS) == 0});
    }
  }
  return facts;
}

}  // namespace railyard::doctor
