#pragma once

// The memory of rings, pools and the drivers' buffers.

#include <memory>
#include <span>
#include <string_view>

#include <railyard/result.hpp>

namespace railyard {

struct NumaMemoryDeleter {
  void operator()(void* memory) const;

  std::size_t mapped_size = 0;  ///< 0 for memory from EAL's heap
};
using NumaMemory = std::unique_ptr<std::byte, NumaMemoryDeleter>;

/// Aligned to a cache line, and on `numa_node` if that has room. It is on EAL's huge pages if EAL
/// has any, and otherwise on ordinary pages, which cost nothing until they are touched.
Result<NumaMemory> allocate_numa_memory(std::size_t size, int numa_node, std::string_view purpose);
/// Moves ordinary pages to `numa_node`, now and when they are first touched, if the system allows.
void prefer_numa_node(std::span<std::byte> memory, int numa_node);
Error out_of_eal_memory(std::size_t size, std::string_view purpose);

}  // namespace railyard
