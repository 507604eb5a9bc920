#pragma once

#include <cstdint>

#include <railyard/memory.hpp>

namespace railyard {

/// What an atomic does to its word. The values travel on the wire: new ones go at the end.
enum class AtomicOp : std::uint8_t {
  add,           ///< wraps around, so a negative number subtracts
  swap,          ///< stores the operand
  compare_swap,  ///< stores the operand if the word equals `expected`
  bit_and,
  bit_or,
  bit_xor,
};

/// One indivisible change to an unsigned word in a peer's host memory, for `Session::atomic`.
///
/// The word's address must be a multiple of its size, and the key needs `Rights::read_write`. The
/// peer's worker makes the change with a sequentially consistent `std::atomic_ref`, so it is atomic
/// against all other peers and workers, and against the owner's own atomics, but not against puts.
struct Atomic {
  AtomicOp op = AtomicOp::add;
  const Key* remote = nullptr;  ///< copied during the call
  std::uint64_t remote_offset = 0;
  std::uint64_t operand = 0;
  std::uint64_t expected = 0;  ///< only for `compare_swap`
  /// The word's size, 4 or 8. With 4, the upper halves of `operand` and `expected` are ignored.
  std::size_t size = sizeof(std::uint64_t);
};

/// Gets the value that the word had before, or the reason why that is not known. It runs as a
/// `Completion` does. A `compare_swap` has stored its operand if that value equals `expected`.
using AtomicHandler = Function<void(const Result<std::uint64_t>&)>;

}  // namespace railyard
