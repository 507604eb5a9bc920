#pragma once

#include <memory>

#include <railyard/node.hpp>

#include "base/codec.hpp"
#include "perf/plan.hpp"

namespace railyard::perf {

/// A registered buffer for a plan, whose pages are all present. It may lie on a GPU, so only the
/// library and these methods may touch its bytes.
class Memory {
 public:
  static Result<Memory> create(Node& node, const Location& location, const Plan& plan,
                               Plan::Layout layout);

  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] Bytes at(std::size_t offset, std::size_t size) const {
    return bytes_.subspan(offset, size);
  }

  // For a plan that verifies: write and check the payload with this number.
  Status fill(std::size_t slot, std::uint64_t number);
  Result<bool> holds(std::size_t slot, std::uint64_t number);

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* address) const;
  };
  /// Mapped as malloc would, but sure to go back to the system.
  using Heap = std::unique_ptr<std::byte, Unmap>;

  Memory(const Plan& plan, Plan::Layout layout, Heap heap, Region region);
  [[nodiscard]] MutableBytes slot_bytes(std::size_t slot) const;
  [[nodiscard]] MutableBytes page_in(MutableBytes slot, std::size_t page) const;

  Plan plan_;
  Plan::Layout layout_;
  Heap heap_;  // outlives the region
  Region region_;
  MutableBytes bytes_;
  Buffer host_copy_;  ///< of one slot of a GPU's buffer; else empty
};

}  // namespace railyard::perf
