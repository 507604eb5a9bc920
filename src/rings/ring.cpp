#include "rings/ring.hpp"

#include <bit>

#include "rings/eal_memory.hpp"

namespace railyard {

void RingDeleter::operator()(rte_ring* ring) const {
  EalMemoryDeleter()(reinterpret_cast<std::byte*>(ring));
}

Result<RawRing> create_raw_ring(unsigned capacity, Consumers consumers, int numa_node) {
  // From the heap, not rte_ring_create: EAL has only a few thousand named memory zones.
  const auto size = static_cast<std::size_t>(rte_ring_get_memsize(std::bit_ceil(capacity + 1)));
  auto memory = allocate_eal_memory(size, numa_node, "a ring");
  if (!memory) {
    return memory.error();
  }
  RawRing ring(reinterpret_cast<rte_ring*>(memory->release()));
  const unsigned flags = RING_F_EXACT_SZ | (consumers == Consumers::one ? RING_F_SC_DEQ : 0U);
  rte_ring_init(ring.get(), "railyard", capacity, flags);
  return ring;
}

}  // namespace railyard
