#pragma once

// The ends of a copy in a memory export, which is read whole and written in place.

#include <atomic>
#include <memory>

#include "files/sink.hpp"
#include "files/source.hpp"

namespace railyard::files {

struct Memory {
  MutableBytes bytes;
  std::atomic_flag being_written;
};

/// `memory` must outlive what these return.
Result<std::unique_ptr<Source>> open_memory_source(const Memory& memory);
Result<std::unique_ptr<Sink>> open_memory_sink(Memory& memory, const Begin& begin,
                                               const std::stop_token& stop);

}  // namespace railyard::files
