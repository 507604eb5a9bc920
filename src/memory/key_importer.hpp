#pragma once

#include <atomic>
#include <memory>

#include "pmd/remote_memory.hpp"

namespace railyard {

/// Becomes true once a peer has stopped using what was recalled.
using Confirmation = std::shared_ptr<std::atomic<bool>>;

/// A lane whose peer has been told how to reach memory one-sided. It lives as long as the lane, and
/// any thread may use it.
class KeyImporter : Immovable {
 public:
  virtual ~KeyImporter() = default;

  [[nodiscard]] virtual const std::shared_ptr<pmd::Gate>& gate() const = 0;
  /// Asks the peer to forget what it knows of these groups. `confirmation` may be null.
  virtual void recall(pmd::GroupMask groups, Confirmation confirmation) = 0;
};

}  // namespace railyard
