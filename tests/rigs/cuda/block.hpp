// A GPU's physical memory. It lies far from the addresses that name it.
#pragma once

#include <atomic>
#include <map>
#include <span>
#include <vector>

#include "api.hpp"

namespace cuda_stand_in {

std::size_t page_size();

/// A System V segment, because another process can attach one by number alone, with no right over
/// its owner, and because it vanishes with its last user.
class Block {
 public:
  /// What all its users share. It has the segment's first page.
  struct Header {
    std::uint64_t token;
    std::atomic<bool> freed;
    std::atomic<std::uint32_t> importers;
  };
  /// What another process needs.
  struct Name {
    int segment;
    int device;
    std::size_t size;
    std::uint64_t token;
  };

  /// Full of junk.
  Block(int device, std::size_t size);
  explicit Block(const Name& name);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  [[nodiscard]] const Name& name() const { return name_; }
  [[nodiscard]] Header& header() const { return *header_; }
  /// As a NIC sees it.
  [[nodiscard]] std::byte* data() const;

  // As the GPU sees it.
  void read(std::size_t offset, std::span<std::byte> into) const;
  void write(std::size_t offset, std::span<const std::byte> bytes);

  /// The GPU goes on seeing the present bytes of this range, whatever a NIC writes there.
  void freeze(std::size_t offset, std::size_t size);
  void flush() { stale_.clear(); }

 private:
  Name name_;
  Header* header_;
  /// Disjoint, by offset.
  std::map<std::size_t, std::vector<std::byte>> stale_;
};

}  // namespace cuda_stand_in
