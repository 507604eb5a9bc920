#pragma once

// The atomics that Railyard has, which act on one word of 4 or 8 bytes.

#include <rdma/fi_atomic.h>

#include "rma.hpp"

namespace railyard::ofi {

struct AtomicRequest {
  Operation operation;
  Target target;
  fi_datatype type;
  fi_op op;
  std::size_t count;  ///< of elements
  const void* operand;
  void* result = nullptr;         ///< for a fetch or a comparison
  const void* compare = nullptr;  ///< for a comparison
};

/// `flags` is 0, `FI_FETCH_ATOMIC` or `FI_COMPARE_ATOMIC`.
int query_atomic(fi_datatype type, fi_op op, fi_atomic_attr* attributes, std::uint64_t flags);

/// Only the worker's thread may call it.
ssize_t start_atomic(const AtomicRequest& request, Peers& peers);

}  // namespace railyard::ofi
