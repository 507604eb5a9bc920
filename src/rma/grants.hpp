#pragma once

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
    /// The driver's key for an offset, and how many bytes from there on it could cover.
    struct Piece {
      std::uint64_t key;
      std::size_t reach;
    };

    /// `offset` is less than `size`.
    [[nodiscard]] Piece piece_at(std::uint64_t offset) const {
      if (offset < pieces.first_size) [[likely]] {
        return {import.memory.key, pieces.first_size - offset};
      }
      offset -= pieces.first_size;
      return {further_keys[offset / pieces.size], pieces.size - offset % pieces.size};
    }

    KeyName key{};
    bool answered = false;
    std::uint64_t size = 0;
    pmd::Import import{};  ///< with no rights if the key can be used only through frames
    pmd::MappedMemory mapped{};
    wire::GrantPieces pieces{.first_size = UINT64_MAX, .size = 0};
    std::vector<std::uint64_t> further_keys{};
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

  /// Returns false if this side did not ask for the grant.
  [[nodiscard]] bool on_grant(const wire::Grant& answer, const wire::Share* share, Bytes pieces);
  /// Gives the same range for each use of a key, so that it is opened once.
  std::shared_ptr<SharedRange> shared(const wire::Share& share);
  void forget(pmd::GroupMask groups);

  /// The other direction: set once this side has granted something over the lane.
  std::shared_ptr<KeyImporter> importer;

 private:
  bool ask(const KeyName& key);
  void look_for(const KeyName& key);
  static void take_pieces(Grant& grant, Decoder fields);

  Stream& stream_;
  const LaneState& lane_;
  const Grant* last_found_ = nullptr;
  std::unordered_map<std::uint64_t, Grant> grants_;
  std::unordered_map<std::uint64_t, std::shared_ptr<SharedRange>> shared_;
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
  void remove(const LaneState& lane) {
    last_lane_ = nullptr;
    lanes_.erase(lane.id);
  }

 private:
  void look_for(const LaneState& lane);

  Stream& stream_;
  const LaneState* last_lane_ = nullptr;
  Grants* last_ = nullptr;
  std::map<LaneId, Grants> lanes_;
};

}  // namespace railyard
