#pragma once

// An optional part of the driver contract, for a lane whose copies are made by the CPUs of one
// host.

#include <atomic>

#include "pmd/remote_memory.hpp"

namespace railyard::pmd {

/// Imported memory that this process has mapped, and can copy without a call into the driver. Its
/// owner never uses the pages again once it has withdrawn them, so a late write harms nothing.
struct MappedMemory {
  [[nodiscard]] bool stands() const {
    return generation->load(std::memory_order_acquire) == exposed_in;
  }

  std::byte* bytes = nullptr;  ///< null if the memory is not mapped
  const std::atomic<std::uint64_t>* generation = nullptr;
  std::uint64_t exposed_in = 0;
};

/// The `read` of a lane that has this needs no region at either end, and the lane never posts a
/// copy. The rules of `Lane` apply.
class SameHost : Immovable {
 public:
  /// Valid for as long as both `import.keep_alive` and the lane live.
  [[nodiscard]] virtual MappedMemory mapping_of(const Import& import) const = 0;

  /// Whether a message that the peer has exposed is best fetched by `read`, and not in frames.
  [[nodiscard]] virtual bool prefers_read(std::size_t size) const = 0;
  /// Says how long such a message took to fetch, so that `prefers_read` can learn.
  virtual void note_fetch(std::size_t size, bool by_read, Duration time) = 0;
  /// A hint about the next batch: it is a page list's, whose pages no cache can hold.
  virtual void expect_cold_pages() = 0;

  /// For memory that the peer reaches by other means: a value that `stands` at the peer until the
  /// group is withdrawn.
  [[nodiscard]] virtual std::uint64_t stamp(unsigned group) const = 0;
  [[nodiscard]] virtual bool stands(std::uint64_t stamp) const = 0;

 protected:
  SameHost() = default;
  ~SameHost() = default;
};

/// How often to ask `LentReads::is_being_read`. A read of `max_copy_size` takes about this long.
inline constexpr Duration read_review_interval = std::chrono::microseconds(100);

/// The peer's CPU cannot be stopped in the middle of a copy. If it was reading a lent buffer when
/// that was withdrawn or fenced, the buffer must stay unchanged until one of these calls lets it
/// go. This is a part of a `Gate`, whose rules apply.
class LentReads : Immovable {
 public:
  [[nodiscard]] virtual bool is_being_read() const = 0;
  /// Gives up waiting for that read. The peer wipes its destination when it gets to the end.
  virtual void disown_read() = 0;

 protected:
  LentReads() = default;
  ~LentReads() = default;
};

}  // namespace railyard::pmd
