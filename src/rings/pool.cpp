#include "rings/pool.hpp"

#include <algorithm>
#include <atomic>

#include <rte_errno.h>

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "rings/eal_memory.hpp"

namespace railyard {
namespace {

constexpr unsigned largest_cache = 64;

}  // namespace

// A forked child shares EAL's heap.
void Pool::Deleter::operator()(rte_mempool* pool) const {
  rte_mempool_free(in_forked_child() ? nullptr : pool);
}

void Pool::Deleter::operator()(rte_mempool_cache* cache) const {
  rte_mempool_cache_free(in_forked_child() ? nullptr : cache);
}

Result<Pool> Pool::create(unsigned count, std::size_t size, int numa_node) {
  static std::atomic<unsigned> serial = 0;
  const std::string name = fmt::format("railyard{}", serial++);
  Pool pool;
  for (const int node : {numa_node, SOCKET_ID_ANY}) {
    pool.cache_.reset(rte_mempool_cache_create(std::clamp(count / 8, 1U, largest_cache), node));
    pool.pool_.reset(rte_mempool_create(name.c_str(), count, static_cast<unsigned>(size), 0, 0,
                                        nullptr, nullptr, nullptr, nullptr, node,
                                        RTE_MEMPOOL_F_NO_IOVA_CONTIG | RTE_MEMPOOL_F_NO_SPREAD));
    if (pool.pool_ && pool.cache_) {
      return pool;
    }
  }
  if (rte_errno == EINVAL) {
    return fail(Errc::system,
                "DPDK has no ring mempool driver; install librte-mempool-ring, or name it with the "
                "EAL argument -d");
  }
  return out_of_eal_memory(count * size, "a pool");
}

}  // namespace railyard
