#pragma once

// The driver contract's terms for one-sided copies.

#include <cstdint>
#include <memory>

#include <railyard/memory.hpp>

#include "base/immovable.hpp"

namespace railyard::pmd {

inline constexpr std::size_t max_copies = 64;
inline constexpr std::size_t max_copy_size = std::size_t{1} << 20U;

/// Exposures fall into groups, which are withdrawn as a whole. A mask has one bit per group.
inline constexpr unsigned exposure_groups = 64;
using GroupMask = std::uint64_t;
/// The group of the buffers that operations lend for the peer to read. Keys spread over the others.
inline constexpr unsigned lent_buffers_group = 0;

/// What a rail's NIC calls a registered range. Zero on rails that need no registration.
struct MemoryHandle {
  std::uint64_t local = 0;
  std::uint64_t remote = 0;
};

struct LocalMemory {
  MutableBytes bytes{};
  Rights rights = Rights::read;
  unsigned group = 0;
  /// Null for memory that is not part of a region.
  const MemoryHandle* handle = nullptr;
  /// Shared memory that holds exactly `bytes` and that the peer may map, or -1.
  int shared_file = -1;
};

/// How to reach exposed memory. It travels between the peers, and only the driver reads `key`.
struct RemoteMemory {
  std::uint64_t address = 0;
  std::uint64_t key = 0;
  /// What can be done one-sided, as `Rights`. It may be less than was asked for.
  std::uint64_t rights = 0;
};

struct Import {
  RemoteMemory memory{};
  /// Keeps `memory` usable.
  std::shared_ptr<void> keep_alive{};
};

struct Copy {
  std::byte* local;
  std::uint64_t local_key;  ///< `MemoryHandle::local`
  std::uint64_t remote;     ///< within an imported `RemoteMemory`
  std::uint64_t remote_key;
  std::size_t size;
};

enum class CopyState : std::uint8_t {
  done,     ///< complete, and the memory was still exposed when it ended
  posted,   ///< `on_copied` or `on_closed` follows
  busy,     ///< no room now; nothing was done
  refused,  ///< withdrawn or unreachable; the destination may have been written. Use frames.
};

class LentReads;

/// Takes back what a lane has exposed. Any thread may use it, even after the lane has gone, so that
/// memory can be handed back while the lane's worker is not being polled.
class Gate : Immovable {
 public:
  virtual ~Gate() = default;

  /// Makes the peer's copies from earlier exposures in these groups end `refused`. False if the
  /// driver cannot: then the peer must confirm that it has stopped, or the lane be fenced.
  virtual bool withdraw(GroupMask groups) = 0;
  /// Fails the lane. On return the peer can no longer reach local memory through it.
  virtual void fence() = 0;
  /// `fence`, after which the copies that this end has posted cannot touch local memory either.
  virtual void fence_both_ways() { fence(); }
  /// Null unless the peer's CPU makes its copies. It lives as long as the gate.
  virtual LentReads* lent_reads() { return nullptr; }
};

}  // namespace railyard::pmd
