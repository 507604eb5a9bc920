// What the kernel does to memory before a device may use it. It is slow, so it needs no lock.
#pragma once

#include <memory>

#include <rdma/ib_user_verbs.h>

#include "core/host.hpp"
#include "core/peer_memory.hpp"

namespace vnic {

struct Pinned {
  enum class Kind : std::uint8_t { host, peermem, dma_buf };

  Kind kind;
  std::uint64_t pages;                  // entries in the device's table
  std::unique_ptr<PeerMapping> peer{};  // unless it is the host's
};

/// Faults the pages in. Memory that is absent or protected is refused, unless peermem takes it.
Pinned pin(const ib_uverbs_reg_mr& request, const Hardware& hardware);
/// The request's `start` is an offset in the dma-buf.
Pinned pin_dma_buf(int fd, const ib_uverbs_reg_mr& request);
/// Sleeps until the device, which serves one registration at a time, has taken the pages.
void hand_over(std::uint64_t pages, DeviceState& device, const HostState& host);

}  // namespace vnic
