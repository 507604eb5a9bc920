#pragma once

// Memory that is known to be the host's without asking a device provider: the calling thread's
// stack, the brk heap, and the process's registered host regions.

#include <array>
#include <cstdint>
#include <optional>

#include <railyard/types.hpp>

#include "base/immovable.hpp"

namespace railyard {

/// A range of addresses that is host memory for as long as the word at `guard` equals `expected`.
/// Whatever could hand its addresses to a device changes that word first.
struct HostRange {
  /// Every address, for ever.
  static HostRange everything();

  [[nodiscard]] bool holds(const std::byte* address) const {
    // Relaxed is enough: a thread that has a device's pointer has synchronised with its allocation,
    // which came after the change.
    return reinterpret_cast<std::uintptr_t>(address) - begin < size &&
           __atomic_load_n(guard, __ATOMIC_RELAXED) == expected;
  }

  std::uintptr_t begin = 0;
  std::uintptr_t size = 0;
  const std::uintptr_t* guard = nullptr;
  std::uintptr_t expected = 0;
};

/// The known range around `address`, if there is one. It takes no lock, and never waits.
std::optional<HostRange> find_host_range(const std::byte* address);

/// The last few ranges in which a worker's payloads lay. One thread uses it at a time, and it stays
/// right when that thread changes.
class KnownHost {
 public:
  [[nodiscard]] bool holds(const std::byte* address) const {
    return ranges_[0].holds(address) || ranges_[1].holds(address) || ranges_[2].holds(address);
  }
  void remember(const HostRange& range) { ranges_ = {range, ranges_[0], ranges_[1]}; }

 private:
  std::array<HostRange, 3> ranges_{};
};

/// Makes a host region known to `find_host_range` for as long as this lives. Beyond `most` of them
/// it does nothing, and the providers are asked about the region as about any other memory.
class HostRegionEntry : Immovable {
 public:
  static constexpr std::size_t most = 4096;

  explicit HostRegionEntry(Bytes bytes);
  ~HostRegionEntry();

 private:
  Bytes listed_;
};

}  // namespace railyard
