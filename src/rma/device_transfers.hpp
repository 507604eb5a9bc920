#pragma once

#include <array>

#include "rma/device_writes.hpp"
#include "rma/exports.hpp"
#include "rma/read_ahead.hpp"

namespace railyard {

/// The initiator's ways with device memory that no NIC moves: staging through the host, and copies
/// between two processes' devices.
class DeviceTransfers : Immovable {
 public:
  DeviceTransfers(Stream& stream, LaneGrants& grants, Exports& exports, DeviceWrites& writes)
      : stream_(stream), grants_(grants), exports_(exports), writes_(writes) {}

  /// A host copy of the bytes at the cursor; "try again" while it is being made. The oldest
  /// transfer and the one that overtakes it each read ahead on their own.
  Result<Source> stage(const Op& op, const Cursor& cursor, bool oldest);
  /// Records that `size` of the staged bytes have been sent.
  void consume(std::size_t size, bool oldest) { ahead_.at(oldest ? 0 : 1)->consume(size); }

  /// Has the target copy from this side's device, since only its owner may write to its own.
  Step put_shared(Op& op, LaneState& lane, const KeyTable::Reader& keys);
  Step get_shared(Op& op, LaneState& lane);
  /// Queues a copy to a get's place on a device. The caller says where from.
  DeviceWrite* add_write(Op& op, const Segment& segment, MutableBytes to);

  /// On return no device is copying any of the operation's bytes.
  void release(Op& op);
  /// Makes what NICs have written for a get visible on its devices.
  Status flush(const Transfer& transfer) const;

 private:
  Stream& stream_;
  LaneGrants& grants_;
  Exports& exports_;
  DeviceWrites& writes_;
  std::array<std::unique_ptr<ReadAhead>, 2> ahead_;
};

}  // namespace railyard
