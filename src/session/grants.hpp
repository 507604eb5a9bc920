#pragma once

#include <unordered_map>

#include "session/control.hpp"
#include "session/shared_range.hpp"
#include "session/wire.hpp"

namespace railyard {

class Link;

/// What the peer has said about how to reach its keys one-sided, over one lane. It allocates only
/// when a key is first used.
class Grants {
 public:
  struct Grant {
    KeyName key{};
    bool answered = false;
    std::uint64_t size = 0;
    pmd::Import import{};  ///< with no rights if the key can be used only through frames
    bool needs_flush = false;
    std::shared_ptr<SharedRange> shared{};
    std::uint64_t stamp = 0;
  };

  explicit Grants(std::size_t capacity) : capacity_(capacity) {}

  /// Null until the peer has answered.
  [[nodiscard]] const Grant* find(const KeyName& key) const {
    const auto found = grants_.find(key.id);
    return found != grants_.end() && found->second.answered ? &found->second : nullptr;
  }
  /// Asks the peer, unless it has been asked. This may evict other grants and unmap their memory,
  /// so nothing that `find` gave may still be in use. False if it sent nothing.
  bool ask(const KeyName& key, LaneId lane, Link& link);

  /// False if it was not asked for.
  [[nodiscard]] bool on_grant(const wire::Grant& answer, const wire::Share* share, pmd::Lane& lane);
  /// The same one for each use of a key, so that it is opened once.
  std::shared_ptr<SharedRange> shared(const wire::Share& share);
  void forget(pmd::GroupMask groups);

 private:
  std::size_t capacity_;
  std::unordered_map<std::uint64_t, Grant> grants_;
  std::unordered_map<std::uint64_t, std::shared_ptr<SharedRange>> shared_;
};

}  // namespace railyard
