#pragma once

#include "operations/operations.hpp"
#include "rma/device_transfers.hpp"
#include "rma/gpu_lanes.hpp"
#include "rma/posted_copies.hpp"
#include "rma/readers.hpp"

namespace railyard {

/// A session's own puts and gets, and the flushes that wait behind them. Each slice takes the best
/// lane, and the best way that it and the key allow: a one-sided copy, a read by the target, or
/// frames.
class Initiator : Immovable {
 public:
  Initiator(Operations& ops, LaneGrants& grants, Exports& exports, DeviceWrites& writes)
      : stream_(ops.stream()),
        ops_(ops),
        grants_(grants),
        writes_(writes),
        devices_(stream_, grants, exports, writes) {}

  [[nodiscard]] bool has_transfers() const { return transfers_ != 0; }
  [[nodiscard]] bool idle() const { return transfers_ == 0 && !owes_recalled_; }
  Readers& readers() { return readers_; }
  GpuLanes& gpu_lanes() { return gpu_lanes_; }

  /// Makes a small put or get at once, if its key's memory is mapped here. False if it must become
  /// an operation, which will also name whatever is wrong with it.
  template <Transfer::Direction direction>
  bool copy_now(const Range& range);
  /// Starts a transfer, or has a flush wait for those that are under way.
  void start(Op& op);
  /// The transfer may issue slices.
  void resume(Op& op);
  /// Issues what credits and room allow. True if it stopped only to keep the poll short.
  bool pump();
  /// Says whether a transfer has started since the last tick: one-sided ones need no frames.
  bool on_tick();

  /// Where the bytes of a `get_data` frame go.
  MutableBytes place(DataFrame& frame);
  void on_data(const DataFrame& frame);
  void on_written(const DeviceWrite& write);
  void on_done(const wire::Done& done);
  void on_grant(const wire::Grant& grant, const wire::Share* share, Bytes pieces);
  void on_recall(pmd::GroupMask groups);
  void on_copied(LaneState& lane, std::uint64_t cookie);

  /// The operation has failed. It ends as soon as the NIC and the peer have let go of its buffers.
  void abandon(Op& op);
  /// Fails the transfers whose local region has been destroyed.
  void fail_lost();
  /// Closes the lanes whose NICs have held on to a failed operation's buffers for too long. That
  /// may be only congestion, so it costs no health.
  void fence(const Op& op);
  /// A NIC that fails a copy is to blame, unless that was to reach a device.
  [[nodiscard]] Error explain(const LaneState& lane, const Error& reason) const;
  /// The lane's posted copies are to be made again. True if a write was among them.
  bool on_lane_closed(const LaneState& lane, const Error& reason);
  void fail_all(const Error& reason);

 private:
  Op* overtaker();
  void forget_failed_puts();
  bool puts_must_wait();
  Step issue(Op& op);
  Step step(Op& op);
  Step copy(Op& op, const LaneSet::Choice& choice);
  Step request(Op& op, wire::Kind kind);
  Step send_put(Op& op);
  Step refuse(Op& op, const Error& reason);
  const Grants::Grant* usable_grant(const LaneState& lane, const Transfer& transfer,
                                    const Segment& segment, bool& unknown);
  Op* find(std::uint64_t id);
  void on_readers_gone();
  void settle(Op& op);
  void end(Op& op);

  Stream& stream_;
  Operations& ops_;
  LaneGrants& grants_;
  DeviceWrites& writes_;
  DeviceTransfers devices_;
  GpuLanes gpu_lanes_{stream_};
  PostedCopies posted_;
  Readers readers_{stream_.worker(), [this] { on_readers_gone(); }};
  List<Op> held_back_;
  List<Op> issuing_;
  List<Op> transferring_;
  List<Op> flushes_;
  std::size_t transfers_ = 0;
  std::size_t shortest_ = SIZE_MAX;  ///< none in `issuing_` is shorter
  std::size_t overtaken_by_ = 0;     ///< bytes that shorter transfers are ahead of the oldest
  /// Frames before this may carry bytes of a put that has failed.
  std::optional<std::uint32_t> failed_puts_end_;
  unsigned settling_ = 0;  ///< questions whether failed puts have stopped landing
  bool started_since_tick_ = false;
  bool owes_settling_ = false;
  bool owes_recalled_ = false;
};

}  // namespace railyard
