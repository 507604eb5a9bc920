#pragma once

// Keeps every region registered with every NIC, while regions and rails come and go.

#include <atomic>
#include <forward_list>
#include <map>
#include <mutex>
#include <optional>

#include "pmd/rail.hpp"

namespace railyard {

/// One range's registrations. Workers read the handles without a lock.
class Pins : Immovable {
 public:
  Pins(MutableBytes bytes, Rights rights) : bytes_(bytes), rights_(rights) {}

  [[nodiscard]] std::optional<pmd::MemoryHandle> handle(unsigned rail) const {
    for (const Pin* pin = newest_.load(std::memory_order_acquire); pin != nullptr;
         pin = pin->older) {
      if (pin->rail == rail) {
        return pin->handle;
      }
    }
    return std::nullopt;
  }

  /// May block.
  Status add(unsigned rail, pmd::Registrar& registrar);
  /// For a rail that has no lanes left, and whose id is never used again.
  void release(unsigned rail);
  /// On return no NIC can touch the range, or will.
  void release_all();

 private:
  struct Pin {
    unsigned rail;
    pmd::MemoryHandle handle;
    const Pin* older;
    std::unique_ptr<pmd::Registration> registration;
  };

  const MutableBytes bytes_;
  const Rights rights_;
  std::atomic<const Pin*> newest_ = nullptr;
  std::mutex mutex_;
  std::forward_list<Pin> pins_;
  bool released_ = false;
};

/// Any thread may use it. Its calls may block, save `add_rail` while there are no regions.
class Registry : Immovable {
 public:
  Result<std::shared_ptr<Pins>> pin(MutableBytes bytes, Rights rights);
  /// After an error some regions are registered with it and some not: remove it.
  Status add_rail(unsigned rail, const std::shared_ptr<pmd::Registrar>& registrar);
  void remove_rail(unsigned rail);

 private:
  std::mutex mutex_;
  std::map<unsigned, std::shared_ptr<pmd::Registrar>> registrars_;
  std::vector<std::weak_ptr<Pins>> ranges_;
  std::size_t ranges_after_sweep_ = 0;
};

}  // namespace railyard
