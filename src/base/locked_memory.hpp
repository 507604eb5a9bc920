#pragma once

#include <cstddef>
#include <optional>

namespace railyard {

/// The kernel's account of what this process has pinned. A page counts once for each registration.
struct LockedMemory {
  std::size_t limit = 0;
  std::size_t pinned = 0;

  [[nodiscard]] std::size_t room() const { return limit > pinned ? limit - pinned : 0; }
};

/// Gives nothing if no limit binds the process.
std::optional<LockedMemory> locked_memory();

}  // namespace railyard
