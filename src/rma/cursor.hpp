#pragma once

#include "operations/op.hpp"
#include "stream/lane_set.hpp"

namespace railyard {

inline bool is_put(const Transfer& transfer) {
  return transfer.direction == Transfer::Direction::put;
}

inline bool all_started(const Transfer& transfer) {
  return transfer.segment == transfer.segments.all().size();
}

inline Placement placement_of(const Segment& segment, const LaneSet& lanes) {
  Placement placement = lanes.placement_of(*segment.region);
  placement.peer_numa_node = segment.peer_numa_node;
  placement.gpus.peer = segment.peer_device.gpu();
  return placement;
}

/// How many bytes a step of a transfer set moving; nothing if it must wait.
using Step = std::optional<std::size_t>;

/// A place in a transfer, which can be moved without committing the transfer to it.
class Cursor {
 public:
  explicit Cursor(const Transfer& transfer)
      : segments_(transfer.segments.all()), index_(transfer.segment), offset_(transfer.offset) {}

  [[nodiscard]] bool at_end() const { return index_ == segments_.size(); }
  [[nodiscard]] const Segment& segment() const { return segments_[index_]; }
  [[nodiscard]] std::size_t index() const { return index_; }
  [[nodiscard]] std::size_t offset() const { return offset_; }
  [[nodiscard]] std::uint64_t remote_offset() const { return segment().remote_offset + offset_; }
  [[nodiscard]] MutableBytes local(std::size_t most = SIZE_MAX) const {
    return segment().local.subspan(offset_, std::min(most, segment().local.size() - offset_));
  }
  /// Gives up to `most` of the segments after the current one.
  [[nodiscard]] std::span<const Segment> ahead(std::size_t most) const {
    return segments_.subspan(index_ + 1, std::min(most, segments_.size() - index_ - 1));
  }
  /// Whether this segment has another region or key than the one before.
  [[nodiscard]] bool changes_memory() const {
    return segment().region != segments_[index_ - 1].region ||
           segment().key != segments_[index_ - 1].key;
  }

  void advance(std::size_t size) {
    offset_ += size;
    if (offset_ == segment().local.size()) {
      ++index_;
      offset_ = 0;
    }
  }
  void commit(Transfer& transfer) const {
    transfer.segment = index_;
    transfer.offset = offset_;
  }
  /// `commit`, when a frame has asked the target to move the bytes up to here.
  void commit_frame(Op& op) const {
    commit(*op.transfer);
    op.reached_peer = true;
    ++op.transfer->frames;
    op.transfer->sent_last = at_end();
    op.transfer->awaits_done = true;
  }

 private:
  std::span<const Segment> segments_;
  std::size_t index_;
  std::size_t offset_;
};

}  // namespace railyard
