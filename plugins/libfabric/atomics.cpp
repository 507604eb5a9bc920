#include "atomics.hpp"

#include <bit>

#include <railyard/device.hpp>

namespace railyard::ofi {
namespace {

// A word of 4 bytes is the start of a `std::uint64_t`.
static_assert(std::endian::native == std::endian::little);

/// Gives the operation and its size, or nothing if Railyard has no such atomic.
std::optional<Atomic> atomic_for(fi_datatype type, fi_op op, std::uint64_t flags) {
  const bool is_short = type == FI_INT32 || type == FI_UINT32 || type == FI_FLOAT;
  const bool is_long = type == FI_INT64 || type == FI_UINT64 || type == FI_DOUBLE;
  const bool is_integer = type != FI_FLOAT && type != FI_DOUBLE;
  const auto only_if = [&](bool applies, AtomicOp result) -> std::optional<Atomic> {
    if (!applies || !(is_short || is_long) || (op == FI_CSWAP) != (flags == FI_COMPARE_ATOMIC)) {
      return std::nullopt;
    }
    return Atomic{.op = result, .size = is_short ? sizeof(std::uint32_t) : sizeof(std::uint64_t)};
  };
  switch (op) {
    case FI_SUM:
      return only_if(is_integer, AtomicOp::add);
    case FI_BAND:
      return only_if(is_integer, AtomicOp::bit_and);
    case FI_BOR:
      return only_if(is_integer, AtomicOp::bit_or);
    case FI_BXOR:
      return only_if(is_integer, AtomicOp::bit_xor);
    case FI_CSWAP:
      return only_if(is_integer, AtomicOp::compare_swap);
    case FI_ATOMIC_WRITE:
      return only_if(true, AtomicOp::swap);
    case FI_ATOMIC_READ:
      return only_if(flags == FI_FETCH_ATOMIC, AtomicOp::bit_or);  // Its operand is 0.
    default:
      return std::nullopt;
  }
}

Status load_word(std::uint64_t& word, const void* from, std::size_t size) {
  return copy_memory(std::as_writable_bytes(std::span(&word, 1)),
                     {static_cast<const std::byte*>(from), size});
}

}  // namespace

int query_atomic(fi_datatype type, fi_op op, fi_atomic_attr* attributes, std::uint64_t flags) {
  const bool is_known = flags == 0 || flags == FI_FETCH_ATOMIC || flags == FI_COMPARE_ATOMIC;
  const std::optional<Atomic> atomic = is_known ? atomic_for(type, op, flags) : std::nullopt;
  if (!atomic) {
    return -FI_EOPNOTSUPP;
  }
  *attributes = {.count = 1, .size = atomic->size};
  return 0;
}

ssize_t start_atomic(const AtomicRequest& request, Peers& peers) {
  const Operation operation = request.operation;
  const std::uint64_t fetches = request.result != nullptr ? FI_FETCH_ATOMIC : 0;
  std::optional<Atomic> atomic = atomic_for(
      request.type, request.op, request.compare != nullptr ? FI_COMPARE_ATOMIC : fetches);
  if (!atomic) {
    warn(
        "this atomic is not offered; ask fi_query_atomic first, or give Open MPI 5 "
        "`--mca osc_rdma_acc_use_amo 0`");
    return -FI_EOPNOTSUPP;
  }
  if (request.count != 1) {
    return -FI_EMSGSIZE;
  }
  Peer* const peer = peers.reach(request.target.peer);
  if (peer == nullptr) {
    return -FI_EINVAL;
  }
  const Result<const Key*> key = Rma::key_of(*peer, request.target.key);
  Status ready = key ? Status() : key.error();
  if (ready && request.op != FI_ATOMIC_READ) {
    ready = load_word(atomic->operand, request.operand, atomic->size);
  }
  if (ready && request.compare != nullptr) {
    ready = load_word(atomic->expected, request.compare, atomic->size);
  }
  if (!ready) {
    return peers.refuse(*peer, operation, ready.error());
  }
  atomic->remote = *key;
  atomic->remote_offset = request.target.offset;
  const MutableBytes result(static_cast<std::byte*>(request.result),
                            request.result != nullptr ? atomic->size : 0);
  const auto on_done = [&peers, peer, operation, result](const Result<std::uint64_t>& old) {
    peers.end(*peer, operation, old.and_then([result](const std::uint64_t& word) {
      return copy_memory(result, std::as_bytes(std::span(&word, 1)).first(result.size()));
    }));
  };
  const Result<OperationId> started = peer->session().atomic(*atomic, on_done);
  return started ? 0 : peers.refuse(*peer, operation, started.error());
}

}  // namespace railyard::ofi
