#include "rings/eal_memory.hpp"

#include <rte_malloc.h>

#include "base/cpu.hpp"
#include "base/errors.hpp"
#include "base/fork.hpp"
#include "base/units.hpp"

namespace railyard {

void EalMemoryDeleter::operator()(std::byte* memory) const {
  if (!in_forked_child()) {  // which shares the heap
    rte_free(memory);
  }
}

Result<EalMemory> allocate_eal_memory(std::size_t size, int numa_node, std::string_view purpose) {
  for (const int node : {numa_node, SOCKET_ID_ANY}) {
    if (void* const memory = rte_malloc_socket("railyard", size, cache_line, node)) {
      return EalMemory(static_cast<std::byte*>(memory));
    }
  }
  return out_of_eal_memory(size, purpose);
}

Error out_of_eal_memory(std::size_t size, std::string_view purpose) {
  return fail(Errc::no_memory,
              "EAL has no room for {} ({}); give it more with the EAL argument -m, or more huge "
              "pages",
              purpose, format_size(size));
}

}  // namespace railyard
