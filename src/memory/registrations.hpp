#pragma once

#include <atomic>
#include <bit>
#include <forward_list>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <vector>

#include "memory/gpu_use.hpp"
#include "pmd/rail.hpp"

namespace railyard {

class Registry;

/// The registrations that hold one range on one NIC. There are several if the range is longer than
/// the NIC takes at once, and then no copy may cross from one piece into the next.
struct Pieces {
  /// The length of each but the last, which is a power of two.
  std::size_t size = 0;
  std::vector<std::unique_ptr<pmd::Registration>> registrations{};
};

/// One range's registrations. Workers read the handles without a lock.
class Registrations : public std::enable_shared_from_this<Registrations>, Immovable {
 public:
  struct Spec {
    MutableBytes bytes{};
    Rights rights = Rights::none;
    DevicePlace place{};
    /// Whether a rail registers the range only once a transfer wants that.
    bool on_demand = false;
  };

  Registrations(Spec given, std::weak_ptr<Registry> owner)
      : spec(std::move(given)), registry(std::move(owner)) {}

  /// A rail's handle for an address, and how many bytes from there on it could cover.
  struct Piece {
    pmd::MemoryHandle handle{};
    std::size_t reach = SIZE_MAX;
  };

  [[nodiscard]] bool is_registered_with(unsigned rail) const {
    const Entry* const entry = find(rail);
    return entry != nullptr && !entry->handles.empty();
  }
  /// The range must be registered with the rail, and hold the address.
  [[nodiscard]] Piece piece_at(unsigned rail, const std::byte* address) const {
    const Entry& entry = *find(rail);
    const auto offset = static_cast<std::size_t>(address - spec.bytes.data());
    const std::size_t size = entry.pieces.size;
    return {entry.handles[offset >> static_cast<unsigned>(std::countr_zero(size))],
            size - (offset & (size - 1))};
  }
  /// Asks for a registration on a rail that has no handle. It says "try again" while a helper
  /// thread makes one, and fails if that has failed for good. It succeeds if the handle has just
  /// come, or if the bytes must go in frames.
  Status demand(unsigned rail);

  /// Registers the range with a rail, which may block. Several rails can be added at once. Host
  /// memory that a rail has refused goes in frames there.
  Status add(unsigned rail, pmd::Registrar* registrar);
  /// Deregisters the range from a rail that has no lanes left, and whose id is never used again.
  void release(unsigned rail);
  /// On return no NIC can touch the range, or will.
  void release_all();

  /// Notes that a peer has been given a handle, so that only deregistration is sure to stop it.
  void note_lent() { lent_ = true; }
  /// Whether a peer's NIC may be able to reach the range.
  [[nodiscard]] bool was_lent() const { return lent_ && newest_ != nullptr; }
  /// Whether some rail has been left without a handle.
  [[nodiscard]] bool has_failed() const { return failed_; }
  /// Whether another region of the same memory could take these over.
  [[nodiscard]] bool reusable() const;
  [[nodiscard]] bool belongs_to(const Registry& owner) const;

  const Spec spec;
  const std::weak_ptr<Registry> registry;

 private:
  struct Entry {
    unsigned rail;
    std::vector<pmd::MemoryHandle> handles;  ///< they outlast the pieces
    Status status;
    const Entry* older;
    Pieces pieces;
  };

  [[nodiscard]] const Entry* find(unsigned rail) const {
    const Entry* entry = newest_.load(std::memory_order_acquire);
    while (entry != nullptr && entry->rail != rail) {
      entry = entry->older;
    }
    return entry;
  }
  Status register_with(unsigned rail, pmd::Registrar* registrar);
  Result<Pieces> map_device(unsigned rail, pmd::Registrar& registrar);

  std::atomic<const Entry*> newest_ = nullptr;
  std::atomic<bool> lent_ = false;
  std::atomic<bool> failed_ = false;
  std::shared_mutex adding_;  ///< for `released_`
  bool released_ = false;
  std::mutex mutex_;
  std::forward_list<Entry> entries_;
  std::set<unsigned> demanded_;
};

}  // namespace railyard
