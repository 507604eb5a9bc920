#pragma once

#include "bindings.hpp"

namespace railyard::python {

/// The memory of a Python object, which stays in place while this lives.
struct Buffer {
  Reference owner;  ///< a memoryview, or a DLPack capsule
  MutableBytes bytes;
  std::size_t item_size = 1;
  bool signed_items = false;
  bool integer_items = false;
  bool contiguous = true;
  bool read_only = false;
  bool on_device = false;
};

/// A CUDA stream whose work an operation must wait for.
using Stream = std::optional<std::uintptr_t>;

Precondition precondition_for(Stream stream);
/// Reads a host buffer of integers with 4 or 8 bytes each.
std::vector<PageIndex> indices_in(const Buffer& buffer);

}  // namespace railyard::python
