#pragma once

#include <algorithm>
#include <vector>

#include "operations/op.hpp"

namespace railyard {

/// The batches of one-sided copies that a session's NICs have. A batch's cookie is its place here.
class PostedCopies : Immovable {
 public:
  struct Batch {
    Op* op = nullptr;  ///< null while the place is free
    LaneState* lane = nullptr;
    std::pair<std::size_t, std::size_t> start{};  ///< its segment and offset
    std::size_t bytes = 0;
    std::uint32_t serial = 0;
    pmd::GroupMask groups = 0;  ///< of its keys
    bool recalled = false;
  };

  [[nodiscard]] std::span<const Batch> all() const { return batches_; }

  [[nodiscard]] std::size_t next_cookie() const {
    return free_.empty() ? batches_.size() : free_.back();
  }
  /// Adds a batch that begins where the operation's transfer stands.
  void add(Op& op, LaneState& lane, std::size_t bytes, pmd::GroupMask groups) {
    Transfer& transfer = *op.transfer;
    const Batch batch{
        &op, &lane, {transfer.segment, transfer.offset}, bytes, lane.stats.on_sent(bytes), groups};
    if (free_.empty()) {
      batches_.push_back(batch);
    } else {
      batches_[free_.back()] = batch;
      free_.pop_back();
    }
    ++transfer.posted_copies;
    ++lane.posted_copies;
  }
  Batch take(std::size_t cookie) {
    const Batch batch = std::exchange(batches_[cookie], {});
    free_.push_back(cookie);
    --batch.op->transfer->posted_copies;
    --batch.lane->posted_copies;
    return batch;
  }

  /// Marks the batches that may use keys of these groups.
  void recall(pmd::GroupMask groups) {
    for (Batch& batch : batches_) {
      batch.recalled = batch.recalled || (batch.groups & groups) != 0;
    }
  }
  [[nodiscard]] bool has_recalled() const {
    return std::ranges::any_of(batches_, &Batch::recalled);
  }

  /// How many of the operation's batches are on lanes that traffic has left.
  [[nodiscard]] unsigned stranded(const Op& op) const {
    return static_cast<unsigned>(std::ranges::count_if(
        batches_, [&op](const Batch& batch) { return batch.op == &op && !batch.lane->usable(); }));
  }
  /// The cookie of the lane's oldest batch.
  [[nodiscard]] std::optional<std::size_t> oldest_on(const LaneState& lane) const {
    std::optional<std::size_t> oldest;
    for (std::size_t cookie = 0; cookie < batches_.size(); ++cookie) {
      const Batch& batch = batches_[cookie];
      if (batch.lane == &lane &&
          (!oldest || wire::before(batch.serial, batches_[*oldest].serial))) {
        oldest = cookie;
      }
    }
    return oldest;
  }
  /// The operation whose batch made the lane fail, if there is one.
  [[nodiscard]] Op* op_at_fault(const LaneState& lane) const {
    const auto named = lane.driver->batch_at_fault();
    const auto cookie = named ? named : oldest_on(lane);
    return cookie ? batches_[*cookie].op : nullptr;
  }

 private:
  std::vector<Batch> batches_;
  std::vector<std::size_t> free_;
};

}  // namespace railyard
