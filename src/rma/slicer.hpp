#pragma once

#include "operations/operations.hpp"
#include "rma/device_transfers.hpp"
#include "rma/gpu_lanes.hpp"
#include "rma/late_writes.hpp"
#include "rma/posted_copies.hpp"

namespace railyard {

/// Issues the slices of a session's puts and gets. Each slice takes the best lane, and the best way
/// that it and the key allow: a one-sided copy, a read by the target, or frames.
class Slicer : Immovable {
 public:
  Slicer(Operations& ops, LaneGrants& grants, LateWrites& late_writes, DeviceTransfers& devices,
         PostedCopies& posted)
      : stream_(ops.stream()),
        ops_(ops),
        grants_(grants),
        late_writes_(late_writes),
        devices_(devices),
        posted_(posted) {}

  GpuLanes& gpu_lanes() { return gpu_lanes_; }

  /// Makes a small put or get at once, if its key's memory is mapped here. False if it must become
  /// an operation, which will also name whatever is wrong with it.
  template <Transfer::Direction direction>
  bool copy_now(const Range& range);
  /// Issues the transfer's next slice, or fails it. `oldest` says that it overtakes no other.
  Step step(Op& op, bool oldest);

 private:
  Step copy(Op& op, const LaneSet::Choice& choice);
  Step request(Op& op, wire::Kind kind);
  Step send_put(Op& op, bool oldest);
  Step refuse(Op& op, const Error& reason);
  const Grants::Grant* usable_grant(const LaneState& lane, const Transfer& transfer,
                                    const Segment& segment, bool& unknown);

  Stream& stream_;
  Operations& ops_;
  LaneGrants& grants_;
  LateWrites& late_writes_;
  DeviceTransfers& devices_;
  PostedCopies& posted_;
  GpuLanes gpu_lanes_{stream_};
};

}  // namespace railyard
