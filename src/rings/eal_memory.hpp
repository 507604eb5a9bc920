#pragma once

#include <memory>
#include <string_view>

#include <railyard/result.hpp>

namespace railyard {

struct EalMemoryDeleter {
  void operator()(std::byte* memory) const;
};
using EalMemory = std::unique_ptr<std::byte, EalMemoryDeleter>;

/// Aligned to a cache line, on `numa_node` if that has room, and on huge pages if EAL has them.
Result<EalMemory> allocate_eal_memory(std::size_t size, int numa_node, std::string_view purpose);
Error out_of_eal_memory(std::size_t size, std::string_view purpose);

}  // namespace railyard
