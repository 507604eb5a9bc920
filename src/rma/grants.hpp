#pragma once

#include <algorithm>
#include <map>
#include <unordered_map>
#include <vector>

#include "memory/key_importer.hpp"
#include "rma/cursor.hpp"
#include "rma/shared_range.hpp"
#include "stream/stream.hpp"

namespace railyard {

/// What the peer has said about how to reach its keys one-sided, over one lane. It allocates only
/// when a key is first used.
class Grants : Immovable {
 public:
  struct Grant {
    struct Extent {
      std::uint64_t end;  ///< as an offset into the key's memory
      wire::Extent place;
    };

    /// Where `import` begins.
    [[nodiscard]] std::uint64_t extents_end() const {
      return extents.empty() ? 0 : extents.back().end;
    }
    /// What one copy could cover from `offset` on, which is less than `size`.
    [[nodiscard]] wire::Extent extent_at(std::uint64_t offset) const {
      if (offset >= extents_end()) [[likely]] {
        return {size - offset, import.memory.address + offset - extents_end(), import.memory.key};
      }
      const auto& [end, place] = *std::ranges::upper_bound(extents, offset, {}, &Extent::end);
      return {end - offset, place.address + place.size - (end - offset), place.key};
    }

    KeyName key{};
    bool answered = false;
    std::uint64_t size = 0;
    pmd::Import import{};  ///< with no rights if the key can be used only through frames
    pmd::MappedMemory mapped{};
    std::vector<Extent> extents{};
    bool needs_flush = false;
    std::shared_ptr<SharedRange> shared{};
    std::uint64_t stamp = 0;
  };

  Grants(Stream& stream, const LaneState& lane) : stream_(stream), lane_(lane) {}

  /// Returns null until the peer has answered, and while the lane is in doubt.
  [[nodiscard]] const Grant* find(const KeyName& key) {
    if (last_found_ == nullptr || last_found_->key.id != key.id) {
      look_for(key);
    }
    return lane_.state == LaneState::State::working ? last_found_ : nullptr;
  }
  /// Asks the peer about the keys of a whole batch, so that a list with a key for each range does
  /// not take a round trip for each. This may evict other grants and unmap their memory, so nothing
  /// that `find` gave may still be in use.
  void ask(const Cursor& cursor);

  /// Keeps extents for the grant that follows them. False if they are malformed, or too many.
  [[nodiscard]] bool on_extents(Decoder& body);
  /// Returns false if the grant is malformed, or this side did not ask for it.
  [[nodiscard]] bool on_grant(Decoder& body, const wire::Grant& answer);
  /// Gives the same range for each use of a key, so that it is opened once.
  std::shared_ptr<SharedRange> shared(const wire::Share& share);
  void forget(pmd::GroupMask groups);
  void forget_key(std::uint64_t id);

  /// The other direction: set once this side has granted something over the lane.
  std::shared_ptr<KeyImporter> importer;

 private:
  bool ask(const KeyName& key);
  void look_for(const KeyName& key);

  Stream& stream_;
  const LaneState& lane_;
  const Grant* last_found_ = nullptr;
  std::unordered_map<std::uint64_t, Grant> grants_;
  std::unordered_map<std::uint64_t, std::shared_ptr<SharedRange>> shared_;
  std::vector<Grant::Extent> next_extents_;
  std::size_t extents_held_ = 0;  ///< by `grants_`
};

/// The grants of each lane that has been used for RMA.
class LaneGrants : Immovable {
 public:
  explicit LaneGrants(Stream& stream) : stream_(stream) {}

  Grants& of(const LaneState& lane) {
    if (&lane != last_lane_) {
      look_for(lane);
    }
    return *last_;
  }
  void forget(pmd::GroupMask groups) {
    for (auto& [id, grants] : lanes_) {
      grants.forget(groups);
    }
  }
  void forget_key(std::uint64_t key_id) {
    for (auto& [id, grants] : lanes_) {
      grants.forget_key(key_id);
    }
  }
  // These two return false if the frame breaks the rules.
  [[nodiscard]] bool on_extents(Decoder& body);
  [[nodiscard]] bool on_grant(Decoder& body);
  void remove(const LaneState& lane) {
    last_lane_ = nullptr;
    lanes_.erase(lane.id);
  }

 private:
  void look_for(const LaneState& lane);
  /// Null if the lane has closed since it was asked about.
  Grants* of_open(std::uint64_t lane);

  Stream& stream_;
  const LaneState* last_lane_ = nullptr;
  Grants* last_ = nullptr;
  std::map<LaneId, Grants> lanes_;
};

}  // namespace railyard
