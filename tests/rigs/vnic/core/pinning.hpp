// What the kernel does to memory before a device may use it. It is slow, so it needs no lock.
#pragma once

#include <memory>

#include <rdma/ib_user_verbs.h>

#include "core/peer_memory.hpp"

namespace vnic {

struct Pinned {
  enum class Kind : std::uint8_t { host, peermem, dma_buf };

  Kind kind = Kind::host;
  std::unique_ptr<PeerMapping> peer{};  // unless it is the host's
};

/// Faults the pages in. Memory that is absent or protected is refused, unless peermem takes it.
Pinned pin(const ib_uverbs_reg_mr& request);
/// The request's `start` is an offset in the dma-buf.
Pinned pin_dma_buf(int fd, const ib_uverbs_reg_mr& request);

}  // namespace vnic
