#pragma once

#include <memory>

#include <railyard/node.hpp>

#include "perf/plan.hpp"

namespace railyard::perf {

/// A registered buffer whose pages are all present.
class Memory {
 public:
  static Result<Memory> create(Node& node, MemoryKind kind, std::size_t size, Rights rights);

  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] MutableBytes at(std::size_t offset, std::size_t size) const {
    return bytes_.subspan(offset, size);
  }

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* address) const;
  };
  /// Mapped as malloc would, but sure to go back to the system.
  using Heap = std::unique_ptr<std::byte, Unmap>;

  Memory(Heap heap, Region region);

  Heap heap_;  // outlives the region
  Region region_;
  MutableBytes bytes_;
};

}  // namespace railyard::perf
