// The process's unified address space.
#pragma once

#include <bitset>
#include <memory>

#include "block.hpp"
#include "settings.hpp"

namespace cuda_stand_in {

struct Context;

inline constexpr std::size_t granularity = 2 << 20;

enum class Kind : std::uint8_t { plain, imported, chunk, managed, pinned };

/// The address space owns it, and each copy under way shares it.
struct Allocation {
  Kind kind;
  std::size_t size;
  int device;
  Context* context = nullptr;      // a chunk has none
  std::shared_ptr<Block> block{};  // the CPU may touch what has none
  std::size_t skew = 0;            // from the start of the block
  bool rdma_capable = false;
  CUdeviceptr base = 0;
  std::uint64_t id = 0;
  bool sync_memops = false;
  bool gone = false;
  std::bitset<max_gpus> readers{}, writers{};  // of a chunk
  unsigned opens = 1;                          // of an import
};

/// Part of an allocation. The offset counts from the start of its block, if it has one.
struct Piece {
  std::shared_ptr<Allocation> allocation;
  std::size_t offset;
  std::size_t size;
};

class AddressSpace {
 public:
  using Allocations = std::map<CUdeviceptr, std::shared_ptr<Allocation>>;
  struct Span {
    CUdeviceptr base = 0;
    std::size_t size = 0;
  };

  AddressSpace();

  /// Whether the address is of those that the CPU cannot touch, in use or not.
  [[nodiscard]] bool is_device(CUdeviceptr address) const;
  [[nodiscard]] Allocation* find(CUdeviceptr address) const;
  /// Only chunks of one reservation join up. With `whole_pages`, an allocation extends over its
  /// block. Empty unless the range is covered.
  [[nodiscard]] std::vector<Piece> pieces(CUdeviceptr address, std::size_t size,
                                          bool whole_pages = false) const;
  [[nodiscard]] const Allocations& allocations() const { return allocations_; }
  [[nodiscard]] bool under_copy(const Allocation& allocation) const;

  /// Gives it an id, and an address unless it is a chunk.
  CUdeviceptr add(Allocation allocation);
  void remove(Allocation& allocation);

  CUdeviceptr reserve(std::size_t size, std::size_t alignment);
  void unreserve(CUdeviceptr base);
  /// Empty if there is none.
  [[nodiscard]] Span reservation_at(CUdeviceptr address) const;

 private:
  /// The lowest addresses that are free, so that they are reused at once.
  CUdeviceptr take(std::size_t size, std::size_t alignment);

  CUdeviceptr arena_;
  std::map<CUdeviceptr, std::size_t> taken_;
  std::map<CUdeviceptr, std::size_t> reservations_;
  Allocations allocations_;
  std::uint64_t last_id_ = 0;
};

}  // namespace cuda_stand_in
