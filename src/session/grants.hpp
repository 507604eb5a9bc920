#pragma once

#include <unordered_map>

#include "session/link.hpp"

namespace railyard {

/// What the peer has said about how to reach its keys one-sided, over this lane. It allocates only
/// when a key is first used.
class Grants {
 public:
  struct Grant {
    KeyName key{};
    bool answered = false;
    std::uint64_t size = 0;
    pmd::Import import{};  ///< with no rights if the key can be used only through frames
  };

  /// Asks the peer, if it has not been asked. Null until it has answered.
  const Grant* look_up(const KeyName& key, Link& link) {
    const auto found = grants_.find(key.id);
    if (found == grants_.end()) {
      ask(key, link);
      return nullptr;
    }
    return found->second.answered ? &found->second : nullptr;
  }

  /// False if it was not asked for.
  [[nodiscard]] bool on_grant(const wire::Grant& answer, pmd::Lane& lane);
  void forget(pmd::GroupMask groups);
  void clear() { grants_ = {}; }

 private:
  void ask(const KeyName& key, Link& link);

  std::unordered_map<std::uint64_t, Grant> grants_;
};

}  // namespace railyard
