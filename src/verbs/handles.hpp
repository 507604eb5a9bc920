#pragma once

// Owners of rdma-core's objects. Each must go before the objects that it was made from.

#include <memory>

#include <infiniband/verbs.h>

namespace railyard::verbs {

template <auto destroy>
struct Deleter {
  void operator()(auto* object) const { destroy(object); }
};

/// `ibv_dealloc_td` is `static inline`, so it cannot be a template's argument.
struct ThreadDomainDeleter {
  void operator()(ibv_td* domain) const { ibv_dealloc_td(domain); }
};

using Context = std::unique_ptr<ibv_context, Deleter<ibv_close_device>>;
using ProtectionDomain = std::unique_ptr<ibv_pd, Deleter<ibv_dealloc_pd>>;
using ThreadDomain = std::unique_ptr<ibv_td, ThreadDomainDeleter>;
using MemoryRegion = std::unique_ptr<ibv_mr, Deleter<ibv_dereg_mr>>;
using CompletionChannel = std::unique_ptr<ibv_comp_channel, Deleter<ibv_destroy_comp_channel>>;
using CompletionQueue = std::unique_ptr<ibv_cq, Deleter<ibv_destroy_cq>>;
using SharedReceiveQueue = std::unique_ptr<ibv_srq, Deleter<ibv_destroy_srq>>;
using QueuePair = std::unique_ptr<ibv_qp, Deleter<ibv_destroy_qp>>;

}  // namespace railyard::verbs
