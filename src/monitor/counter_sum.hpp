#pragma once

#include <memory>
#include <set>
#include <vector>

#include <railyard/status.hpp>

#include "slowpath/inbox.hpp"
#include "stream/binding.hpp"

namespace railyard {

/// The counters of all the lanes that a rail, a peer or a worker has ever had. Reading them asks
/// nothing of a worker. The slow path owns it.
class CounterSum : Immovable {
 public:
  /// Counters for a new lane, which are part of each of `sums`. Once the last holder, on any
  /// thread, has let go of them, the slow path behind `inbox` keeps only what they came to.
  static std::shared_ptr<LaneCounters> open_lane(std::vector<std::shared_ptr<CounterSum>> sums,
                                                 std::shared_ptr<Inbox> inbox);

  void read(Counters& into) const;

 private:
  Counters closed_;
  std::set<std::shared_ptr<const LaneCounters>> open_;
};

}  // namespace railyard
