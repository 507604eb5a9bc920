#include "rings/numa_memory.hpp"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <vector>

#include <rte_eal.h>
#include <rte_malloc.h>

#include "base/cpu.hpp"
#include "base/errors.hpp"
#include "base/fork.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

/// Without huge pages, EAL's heap cannot grow and knows of no NUMA node, so it is not used.
Result<NumaMemory> map_ordinary_pages(std::size_t size, int numa_node, std::string_view purpose) {
  // The mapping is shared, so that a fork neither copies it nor makes the next writes fault.
  void* const address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                               MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    return fail(Errc::no_memory,
                "there is no room for {} ({}); raise `ulimit -v`, or use fewer workers or rails",
                purpose, format_size(size));
  }
  NumaMemory memory(static_cast<std::byte*>(address), {size});
  prefer_numa_node({memory.get(), size}, numa_node);
  return memory;
}

}  // namespace

void NumaMemoryDeleter::operator()(void* memory) const {
  if (mapped_size != 0) {
    ::munmap(memory, mapped_size);
  } else if (!in_forked_child()) {  // which shares the heap
    rte_free(memory);
  }
}

Result<NumaMemory> allocate_numa_memory(std::size_t size, int numa_node, std::string_view purpose) {
  if (rte_eal_has_hugepages() == 0) {
    return map_ordinary_pages(size, numa_node, purpose);
  }
  for (const int node : {numa_node, SOCKET_ID_ANY}) {
    if (void* const memory = rte_malloc_socket("railyard", size, cache_line, node)) {
      return NumaMemory(static_cast<std::byte*>(memory));
    }
  }
  return out_of_eal_memory(size, purpose);
}

void prefer_numa_node(std::span<std::byte> memory, int numa_node) {
  if (numa_node < 0) {
    return;
  }
  constexpr std::size_t word_bits = sizeof(unsigned long) * CHAR_BIT;
  const auto node = static_cast<std::size_t>(numa_node);
  std::vector<unsigned long> nodes(node / word_bits + 1);
  nodes.back() = 1UL << (node % word_bits);
  const auto start = reinterpret_cast<std::uintptr_t>(memory.data());
  const std::size_t into_page = start % static_cast<std::size_t>(::getpagesize());
  // The kernel reads one bit fewer than it is told to.
  ::syscall(SYS_mbind, start - into_page, memory.size() + into_page, long{MPOL_PREFERRED},
            nodes.data(), nodes.size() * word_bits + 1, long{MPOL_MF_MOVE});
}

Error out_of_eal_memory(std::size_t size, std::string_view purpose) {
  return fail(Errc::no_memory, "EAL has no room for {} ({}); {}", purpose, format_size(size),
              rte_eal_has_hugepages() != 0
                  ? "reserve more huge pages, as `railyard doctor` suggests"
                  : "give it more with the EAL argument -m");
}

}  // namespace railyard
