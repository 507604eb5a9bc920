#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "pmd/remote_memory.hpp"

namespace railyard {

/// Becomes true once a peer has stopped using what was recalled.
using Confirmation = std::shared_ptr<std::atomic<bool>>;

/// Whole groups of keys, or a single key.
struct Recall {
  pmd::GroupMask groups = 0;
  std::optional<std::uint64_t> id{};
};

/// A lane whose peer has been told how to reach memory one-sided. It lives as long as the lane, and
/// any thread may use it.
class KeyImporter : Immovable {
 public:
  virtual ~KeyImporter() = default;

  [[nodiscard]] virtual const std::shared_ptr<pmd::Gate>& gate() const = 0;
  /// Asks the peer to forget what it knows of these keys. `confirmation` may be null.
  virtual void recall(Recall keys, Confirmation confirmation) = 0;
};

}  // namespace railyard
