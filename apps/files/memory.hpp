#pragma once

// The ends of a copy in a memory export.

#include <atomic>
#include <memory>
#include <mutex>

#include "files/sink.hpp"
#include "files/source.hpp"

namespace railyard::files {

/// The contents of a memory export. A write is gathered elsewhere and lands at once, so a reader
/// gets the old contents, the new ones, or an error.
struct Memory {
  static constexpr std::uint32_t widest_mode = 0644;

  MutableBytes bytes;
  std::uint32_t mode = widest_mode;  ///< no wider than those of the files that it holds
  std::uint64_t version = 0;
  mutable std::mutex mutex;        ///< guards the above
  std::atomic_flag being_written;  ///< by one copy at a time, which bounds what is gathered
};

/// `memory` must outlive what these return.
Result<std::unique_ptr<Source>> open_memory_source(const Memory& memory, const Begin& begin);
Result<std::unique_ptr<Sink>> open_memory_sink(Memory& memory, const Begin& begin,
                                               const std::stop_token& stop);

}  // namespace railyard::files
