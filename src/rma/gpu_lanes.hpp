#pragma once

#include <vector>

#include "stream/stream.hpp"

namespace railyard {

/// Gets a session lanes between the rails of the GPUs that it uses. There are too many pairs of
/// GPUs to connect them all when it opens.
class GpuLanes : Immovable {
 public:
  explicit GpuLanes(Stream& stream) : stream_(stream) {}

  /// Whether a transfer should wait a moment for a better lane than `best`: memory is mapped for
  /// each NIC that it uses, which may take long.
  bool should_wait(const Gpus& gpus, const LaneState& best);
  /// The slow path says what the best lane will be worth.
  void on_best(const Gpus& gpus, const PathCost& best);
  /// Takes the acceptor's request for lanes, since an acceptor cannot connect them itself.
  void on_request(const wire::LaneRequest& request);

 private:
  struct Known {
    Gpus gpus;
    Deadline patience_ends;
    std::optional<PathCost> best{};
  };

  Known* find_or_add(const Gpus& gpus, bool tell_peer);

  Stream& stream_;
  std::vector<Known> known_;
};

}  // namespace railyard
