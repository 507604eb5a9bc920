#pragma once

#include <utility>
#include <vector>

#include "stream/lane_state.hpp"

namespace railyard {

/// A session's lanes, and the choice among them for each frame and copy.
class LaneSet : Immovable {
 public:
  /// Small messages stay on their lane while less than this is on its way.
  static constexpr std::size_t keeping_up = 64 * kib;

  explicit LaneSet(int numa_node) : home_{.numa_node = numa_node} {}

  [[nodiscard]] auto begin() const { return lanes_.begin(); }
  [[nodiscard]] auto end() const { return lanes_.end(); }
  [[nodiscard]] std::size_t size() const { return lanes_.size(); }
  [[nodiscard]] bool empty() const { return lanes_.empty(); }
  /// Returns null if the lane has gone, or has not come yet.
  [[nodiscard]] LaneState* find(std::uint64_t id) const;

  LaneState& add(std::unique_ptr<LaneState> lane, std::uint32_t turn);
  void remove(LaneState& lane);
  /// Chooses the lanes anew. Call it after any change to a lane's state or attributes.
  void elect();

  /// The lane for small messages. This and the next two give null if no lane is usable.
  [[nodiscard]] LaneState* primary() const { return primary_; }
  /// The lane for a frame that is built in the worker's own memory.
  [[nodiscard]] LaneState* for_frame(std::size_t size) {
    if (primary_ == nullptr ||
        (primary_->stats.in_flight() < keeping_up && !primary_->is_congested())) [[likely]] {
      return primary_;
    }
    return for_slice(size, home_).lane;
  }

  struct Choice {
    LaneState* lane = nullptr;
    unsigned equals = 0;  ///< how many lanes share the transfer
  };
  /// Of the best-ranked lanes that are not congested, the one that would be done with `size` more
  /// bytes soonest. While several share the work and that one is full, none, unless `size` is
  /// small.
  [[nodiscard]] Choice for_slice(std::size_t size, const Placement& buffers);
  /// Whether a choice since the last call could have used more rails: it was for device memory, or
  /// for more than one lane keeps up with.
  [[nodiscard]] bool take_bulk() { return has_bulk_ && std::exchange(has_bulk_, false); }

  /// `find_node` is asked only if it matters. A buffer on no known node counts as the worker's.
  template <class Finder>
  [[nodiscard]] int numa_node_by(const Finder& find_node) const {
    const int node = differ_in_position_ ? find_node() : unknown_numa_node;
    return node != unknown_numa_node ? node : home_.numa_node;
  }
  [[nodiscard]] Placement placement_of(const RegionCore& region) const {
    return {.numa_node = numa_node_by([&region] { return region.numa_node(); }),
            .gpus = {region.place() ? region.place().use->index : std::nullopt}};
  }

 private:
  LaneState* primary_ = nullptr;
  std::vector<std::unique_ptr<LaneState>> lanes_;  ///< by `place`
  Placement home_;
  std::uint32_t turn_ = 0;
  bool differ_in_position_ = false;
  bool has_bulk_ = false;
};

}  // namespace railyard
