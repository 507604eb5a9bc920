#include "rings/ring.hpp"

#include <bit>

namespace railyard {

Result<RawRing> create_raw_ring(unsigned capacity, Consumers consumers, int numa_node) {
  // rte_ring_create would take one of EAL's named memory zones, which are only a few thousand.
  const auto size = static_cast<std::size_t>(rte_ring_get_memsize(std::bit_ceil(capacity + 1)));
  auto memory = allocate_numa_memory(size, numa_node, "a ring");
  if (!memory) {
    return memory.error();
  }
  RawRing ring(reinterpret_cast<rte_ring*>(memory->release()), memory->get_deleter());
  // By default each thread spins until those before it have finished, for whole time slices if one
  // has been preempted. In relaxed tail sync the last to finish moves the tail for all, and with no
  // limit on how far the head runs ahead, nobody waits.
  const unsigned dequeue = consumers == Consumers::one ? RING_F_SC_DEQ : RING_F_MC_RTS_DEQ;
  rte_ring_init(ring.get(), "railyard", capacity, RING_F_EXACT_SZ | RING_F_MP_RTS_ENQ | dequeue);
  ring->rts_prod.htd_max = capacity;
  if (consumers == Consumers::many) {
    ring->rts_cons.htd_max = capacity;
  }
  return ring;
}

}  // namespace railyard
