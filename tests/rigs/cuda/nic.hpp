// GPU memory as NICs reach it: dma-bufs, and mappings through BAR1.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <set>

#include "memory.hpp"

namespace cuda_stand_in {

class NicMapping;

struct Bus {
  /// Keeps its memory alive, but not its addresses.
  struct Part {
    std::shared_ptr<Block> block;
    std::size_t offset;
    std::size_t size;
  };
  /// A dma-buf is the reading end of a pipe, so the other end tells when it has been closed.
  struct DmaBuf {
    int writer;
    CUdeviceptr address;
    std::vector<Part> parts;
  };

  void forget_closed_dma_bufs();
  /// In bytes. Mappings of one page share it.
  [[nodiscard]] std::uint64_t bar1_used(int device) const;
  void break_mappings(CUdeviceptr address) const;
  /// Shows the GPUs the blocks that no write over C2C is still on its way to.
  void land_writes();

  std::map<ino_t, DmaBuf> dma_bufs;
  std::set<NicMapping*> mappings;
  /// The blocks that hide a NIC's writes from their GPU.
  std::set<std::weak_ptr<Block>, std::owner_less<>> unflushed;
  /// Over C2C: when each NIC's writes to a block will have arrived, unless it reads before.
  std::map<std::weak_ptr<Block>, std::map<const void*, std::chrono::steady_clock::time_point>,
           std::owner_less<>>
      arrivals;
};

}  // namespace cuda_stand_in
